"""The baseline: steering as it is usually served, by a hook around `generate`, one at a time."""

import argparse
import json
import threading
from collections.abc import Iterator
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from steering.bundle import load_bundle, shipped_bundles
from steering.checkpoint import load_checkpoint
from steering.engine.architecture import blocks
from steering.identity import identify


def create_app(name: str) -> FastAPI:
    model: Any
    model, tokenizer = load_checkpoint(name)
    identity = identify(name, model, tokenizer.backend_tokenizer)
    flow = load_bundle(shipped_bundles(identity)[0], identity).flow
    assert flow
    block, lock, app = blocks(model)[flow.settings.layer], threading.Lock(), FastAPI()
    flow.to(model.device)

    @app.get("/health")
    def health() -> None:
        pass

    @app.post("/v1/chat/completions")
    def chat(body: dict[str, Any]) -> StreamingResponse:
        inputs = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        count = body["max_tokens"]
        vectors: list[torch.Tensor] = []

        def steer(module: object, arguments: object, output: torch.Tensor) -> torch.Tensor:
            if not vectors:
                vectors.append(flow(output[:, -1].float()).to(output.dtype))
            return output + vectors[0]

        with lock, torch.inference_mode(), block.register_forward_hook(steer):
            output = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count)
        text = tokenizer.decode(output[0, -count:])

        def events() -> Iterator[str]:
            chunk = {
                "choices": [{"delta": {"content": text}}],
                "usage": {"completion_tokens": count},
            }
            yield f"data: {json.dumps(chunk)}\n\n"

        return StreamingResponse(events())

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    uvicorn.run(create_app(arguments.model), port=arguments.port, log_level="warning")
