import asyncio
import random

from service.ipc.pools import FirstFitAllocator


def test_regions_never_overlap_and_all_of_it_comes_back():
    async def scenario():
        allocator, owners, draw = FirstFitAllocator(0, 100), [None] * 100, random.Random(0)

        async def hold(name, nbytes, turns):
            offset = await allocator.allocate(nbytes)
            assert owners[offset : offset + nbytes] == [None] * nbytes
            owners[offset : offset + nbytes] = [name] * nbytes
            for _ in range(turns):
                await asyncio.sleep(0)
            owners[offset : offset + nbytes] = [None] * nbytes
            allocator.free(offset, nbytes)

        await asyncio.gather(*(hold(name, draw.randint(1, 60), draw.randint(0, 9)) for name in range(300)))
        return await allocator.allocate(100)

    assert asyncio.run(asyncio.wait_for(scenario(), 10)) == 0


def test_one_owners_backlog_does_not_keep_another_from_memory():
    async def scenario():
        allocator, order = FirstFitAllocator(0, 64), []

        async def use(owner):
            offset = await allocator.allocate(64, owner)
            order.append(owner)
            await asyncio.sleep(0)
            allocator.free(offset, 64)

        await asyncio.gather(*map(use, "aaaaaaaab"))
        return order

    assert asyncio.run(scenario()).index("b") <= 2
