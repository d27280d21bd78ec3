"""The format for templates that have no tools: Hermes' calls, explained in the system message."""

import json

from infer.chat.formats.base import Tools
from infer.chat.formats.hermes import Hermes
from infer.chat.messages import Message
from infer.chat.repairs import calls_as_text, results_from_the_user, with_instructions
from infer.chat.tools import in_usual_form

_INSTRUCTIONS = """You can call these functions:
{}

To call one, write this, and then wait for its result:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class Generic(Hermes):
    always_held = True  # The model was never trained to write these.

    def adapted(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if not tools:
            return messages, tools
        lines = (json.dumps(in_usual_form(tool)["function"], ensure_ascii=False) for tool in tools)
        messages = results_from_the_user(calls_as_text(self.with_calls, messages))
        return with_instructions(messages, _INSTRUCTIONS.format("\n".join(lines))), []
