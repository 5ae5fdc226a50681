import asyncio

from service.ipc.budget import ByteBudget


def test_callers_get_their_bytes_in_order_and_one_over_the_capacity_runs_alone():
    budget, held = ByteBudget(10), []

    async def use(nbytes):
        await budget.acquire(nbytes)
        held.append((nbytes, budget.used_bytes))
        await asyncio.sleep(0)
        budget.release(nbytes)

    async def use_all():
        await asyncio.gather(*map(use, [4, 5, 8, 1, 25, 2]))

    asyncio.run(use_all())
    assert held == [(4, 4), (5, 9), (8, 8), (1, 9), (25, 25), (2, 2)]
