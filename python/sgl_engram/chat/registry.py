"""Which template a model has."""

from sgl_engram.chat.conversation import ChatError
from sgl_engram.chat.deepseek.template import DeepseekTemplate
from sgl_engram.chat.deepseek.versions import V4, V4_PREVIEW, V41, ChatVersion
from sgl_engram.chat.jinja.files import find_template, special_tokens
from sgl_engram.chat.jinja.template import JinjaTemplate
from sgl_engram.chat.template import ChatTemplate, TextEncoder
from sgl_engram.configs.deepseek_v4 import DeepseekV4Config
from sgl_engram.configs.deepseek_v41 import DeepseekV41Config
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs, flag_name

# Any other value asks for DeepSeek's reasoning or tool calls.
PLAIN_CHAT = {"default_thinking": False, "reasoning_parser": "auto", "tool_call_parser": "auto"}


def deepseek_version(args: ServerArgs, config: ModelConfig) -> ChatVersion | None:
    """None if a Jinja template renders the prompts."""
    if args.chat_template is not None:
        return None
    if isinstance(config.family, DeepseekV4Config):
        return V4 if config.family.dspark_block_size else V4_PREVIEW
    return V41 if isinstance(config.family, DeepseekV41Config) else None


def load_template(args: ServerArgs, config: ModelConfig, encoder: TextEncoder) -> ChatTemplate:
    """Raises `ChatError` if the model has none that works, and `StartupError` if the flags are at fault."""
    if version := deepseek_version(args, config):
        for name in ("reasoning_parser", "tool_call_parser"):
            if (given := getattr(args, name)) not in ("auto", own := getattr(version, name)):
                raise StartupError(f"{flag_name(name)} {given} is for another model. This one's is {own}.")
        return DeepseekTemplate(encoder, config.image_token_id, args.developer_role, version)
    if asked := [flag_name(name) for name, plain in PLAIN_CHAT.items() if getattr(args, name) != plain]:
        raise StartupError(f"{', '.join(asked)}: reasoning and tool calls need a DeepSeek model's own chat template.")
    assert config.tokenizer_file
    folder = config.tokenizer_file.parent
    if (source := find_template(args.chat_template, folder)) is None:
        raise ChatError("This model has no chat template. Use /generate or /v1/completions, or --chat-template FILE.")
    try:
        return JinjaTemplate(source, special_tokens(folder), encoder, args.developer_role or "system")
    except ChatError as error:
        if args.chat_template:
            raise StartupError(f"--chat-template {args.chat_template}: {error}") from None
        raise
