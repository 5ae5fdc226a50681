"""A FastAPI route that only reads its body, on loopback. Usage: python -m scripts.bench_fastapi PORT"""

import sys

import uvicorn
from fastapi import FastAPI, Request

app = FastAPI()
app.get("/health")(lambda: "ok")


@app.post("/v2/models/{model}/infer")
async def infer(request: Request):
    return {"bytes": len(await request.body())}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
