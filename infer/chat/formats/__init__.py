"""The formats, and which of them a chat template has. The first that recognizes it counts."""

from infer.chat.formats import deepseek, gemma4, generic, glm, harmony, hermes, llama3, mistral, xml
from infer.chat.formats.base import Format

FORMATS: tuple[type[Format], ...] = (
    harmony.Harmony,
    gemma4.Gemma4,
    deepseek.DeepSeekFenced,
    deepseek.DeepSeek,
    glm.Glm,
    xml.Xml,
    hermes.Hermes,
    mistral.MistralArgs,
    mistral.MistralList,
    llama3.Llama3,
)


def format_of(template: str, shows_tools: bool) -> Format:
    """Returns a template's format. If its calls are in no known one, they stay text."""
    kind = next((each for each in FORMATS if each.recognizes(template)), Format)
    if not (shows_tools or kind.explains_tools):
        kind = generic.Generic
    return kind(template, shows_tools)
