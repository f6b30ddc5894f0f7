"""Chat templates in the styles of five families, each with a quirk that makes its answers hard to find."""

from tests.support import tiny

_LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>\\n\\n' }}"
    "{% if loop.first %}{{ 'Today: ' + strftime_now('%d %b %Y') + '\\n' if dated else '' }}"
    "{{ tools | tojson + '\\n' if tools else '' }}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson + '<|eom_id|>' }}"
    "{% else %}{{ m.content | trim + '<|eot_id|>' }}{% endif %}{% endfor %}"
    "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt else '' }}"
)
# The tools move to the last question, and a call needs an id.
_MISTRAL = (
    "{{ bos_token }}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system turn') }}"
    "{% elif m.role == 'user' %}{{ '[TOOLS]' + tools | tojson if tools and m is sameas last else '' }}"
    "{{ '[INST] ' + m.content | trim + '[/INST]' }}"
    "{% elif m.role == 'tool' %}{{ '[RESULT]' + m.tool_call_id + m.content }}"
    "{% elif m.tool_calls %}{{ '[CALL]' + m.tool_calls[0].function | tojson + m.tool_calls[0].id + eos_token }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
_GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + loop.cycle('user', 'model') + '\\n' + m.content | trim + '<end_of_turn>\\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)
# Earlier answers lose their reasoning. The last one's is laid out anew, or is an empty block.
_QWEN_3 = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role != 'assistant' %}{{ m.content + '<|im_end|>' }}{% else %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set why = m.reasoning_content or (parts[0].replace('<think>', '') if parts | length > 1 else '') %}"
    "{{ '<think>\\n' + why | trim + '\\n</think>\\n\\n' if loop.last else '' }}OPEN{{ parts[-1].lstrip('\\n') }}"
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}"
    "{{ '<|im_end|>' }}CLOSE{% endif %}{{ '\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
# The template, and its end-of-turn token.
STYLES = {
    "chatml": (tiny.CHATML, "<|im_end|>"),
    "llama3": (_LLAMA_3, "<|eot_id|>"),
    "mistral": (_MISTRAL, "</s>"),
    "gemma": (_GEMMA, "<end_of_turn>"),
    "qwen3": (_QWEN_3.replace("OPEN", "").replace("CLOSE", ""), "<|im_end|>"),
    "qwen3, tagged": (
        _QWEN_3.replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}"),
        "<|im_end|>",
    ),
}
_TOKENS = (
    "<|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> [INST] [/INST] [CALL] [RESULT] <start_of_turn> "
    "<end_of_turn> <think> </think> <tool_call> </tool_call>"
)


def styled_tokenizer(style):
    """It adds BOS to plain text, and pads with the token that ends a turn."""
    template, end = STYLES[style]
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(_TOKENS.split(), special_tokens=True)
    tokenizer.eos_token = end
    tokenizer.pad_token = end
    return tokenizer
