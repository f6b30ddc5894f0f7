"""For Gemma 4, Ollama ignores a Modelfile's TEMPLATE. It takes one of its own renderers, and turns reasoning on.

So the Modelfile has to name the renderer that gives the prompts of training, if there is one.
"""

from engine.chat.fallbacks import MARKER, turn
from engine.chat.template import Template
from engine.export.gguf.go_template import NotExpressible

_START = f"<bos><|turn>system\n{MARKER}<turn|>\n<|turn>user\na<turn|>\n<|turn>model\n"
# With a parser that knows no reasoning, Ollama asks the renderer for none.
_LINES_BY_PROMPT = {
    _START: ["RENDERER gemma4-small", "PARSER passthrough"],
    _START + "<|channel>thought\n<channel|>": ["RENDERER gemma4-large", "PARSER passthrough"],
    _START.replace(MARKER, f"<|think|>\n{MARKER}"): ["RENDERER gemma4-small", "PARSER gemma4"],
}


def ignores_template(model_type: str) -> bool:
    return model_type.startswith("gemma4")


def renderer_lines(template: Template, system_prompt: str | None) -> list[str]:
    prompt = template.render([turn("system", MARKER), turn("user", "a")], generation_prompt=True)
    lines = _LINES_BY_PROMPT.get(prompt.replace(template.tokens.tokenizer.bos_token or "<bos>", "<bos>", 1))
    if not lines:
        raise NotExpressible("for this family Ollama takes only the family's own template, and training had another")
    if not system_prompt:
        return lines
    # Unlike a template, SYSTEM has no escapes.
    if '"""' in system_prompt or not system_prompt.replace("\n", "").replace("\t", "").isprintable():
        raise NotExpressible("for this family, the system prompt must not contain triple quotes or control characters")
    return [*lines, f'SYSTEM """{system_prompt}"""']
