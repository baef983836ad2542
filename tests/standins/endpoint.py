"""A stand-in for an OpenAI-compatible server on loopback, which answers chats greedily with `transformers`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import transformers


@contextmanager
def serving(folder, logprobs=True, key=None):
    """Yields its URL. Like OpenAI's own, it refuses fields that it does not know, and spells tokens as text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float32)

    def entry(token, logprob):
        return {"token": tokenizer.decode([token]), "logprob": float(logprob)}

    @torch.no_grad()
    def answer(request):
        ids = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_dict=True).input_ids
        usage, steps = {"prompt_tokens": len(ids)}, []
        while len(steps) < request["max_tokens"] and (not steps or ids[-1] != tokenizer.eos_token_id):
            values, tokens = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(request["top_logprobs"])
            steps.append(entry(tokens[0], values[0]) | {"top_logprobs": list(map(entry, tokens, values))})
            ids.append(int(tokens[0]))
        choice = {"finish_reason": "stop" if ids[-1] == tokenizer.eos_token_id else "length"}
        choice["message"] = {"content": tokenizer.decode(ids[-len(steps) :], skip_special_tokens=True)}
        return {"choices": [choice | {"logprobs": {"content": steps} if logprobs else None}], "usage": usage}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            known = request.keys() <= {"messages", "logprobs", "top_logprobs", "max_tokens", "temperature", "model"}
            allowed = self.headers.get("Authorization") == (key and f"Bearer {key}")
            status = 404 if self.path != "/v1/chat/completions" else 401 if not allowed else 200 if known else 400
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer(request) if status == 200 else request).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
