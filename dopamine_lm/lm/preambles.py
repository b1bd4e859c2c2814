"""Jinja that runs before a model's own chat template. It is Jinja so that an export can carry it."""

from collections.abc import Mapping
from typing import Any

# For a model without a template.
TRANSCRIPT = "{% for message in messages %}{{ message.content.rstrip() + '\\n' }}{% endfor %}"

# Rewrites tools, calls and results as the text of ordinary messages. A chat without them stays as it is.
PLAIN_TOOLS = r"""{%- set plain = namespace(messages=[], is_needed=tools is defined and tools, last_role='') -%}
{%- for message in messages -%}
  {%- if message.tool_calls -%}{%- set plain.is_needed = true -%}{%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- set own = namespace(role=message.role, content=message.content or '') -%}
  {%- if loop.first and tools is defined and tools -%}
    {%- set offer = namespace(text='You can call these tools:\n') -%}
    {%- for tool in tools -%}{%- set offer.text = offer.text + tool.function | tojson + '\n' -%}{%- endfor -%}
    {%- set offer.text = offer.text + 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>' -%}
    {%- set parts = [own.content, offer.text] if own.role == 'system' else [offer.text, own.content] -%}
    {%- set own.content = parts | join('\n\n') -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set given = call.function.arguments -%}
    {%- set own.content = own.content + '<tool_call>{"name": ' + call.function.name | tojson -%}
    {%- set own.content = own.content + ', "arguments": ' + (given if given is string else given | tojson) -%}
    {%- set own.content = own.content + '}</tool_call>' -%}
  {%- endfor -%}
  {%- if own.role == 'tool' -%}
    {%- set own.role = 'user' -%}
    {%- set own.content = '<tool_response>' + own.content + '</tool_response>' -%}
    {%- if plain.last_role == 'tool' -%}
      {%- set own.content = plain.messages[-1].content + '\n' + own.content -%}
      {%- set plain.messages = plain.messages[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- set plain.messages = plain.messages + [{'role': own.role, 'content': own.content}] -%}
  {%- set plain.last_role = message.role -%}
{%- endfor -%}
{%- set messages = plain.messages if plain.is_needed else messages %}
"""


def with_defaults(system_prompt: str | None, kwargs: Mapping[str, Any]) -> str:
    """Gives a chat what it lacks of these. Jinja reads Python's literals, so the texts stay text."""
    lines = [f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in kwargs.items()]
    if system_prompt is not None:
        system = {"role": "system", "content": system_prompt}
        has_own = "messages[0].role == 'system'"
        lines.append(f"{{%- set messages = messages if {has_own} else [{system!r}] + messages %}}\n")
    return "".join(lines)
