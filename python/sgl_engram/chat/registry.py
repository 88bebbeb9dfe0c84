"""Which template a model has."""

from sgl_engram.chat.conversation import ChatError
from sgl_engram.chat.deepseek_v41.template import DeepseekV41Template
from sgl_engram.chat.jinja.files import find_template, special_tokens
from sgl_engram.chat.jinja.template import JinjaTemplate
from sgl_engram.chat.template import ChatTemplate, TextEncoder
from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs, flag_name

# Any other value asks for DeepSeek-V4.1's reasoning or tool calls.
PLAIN_CHAT = {"default_thinking": False, "reasoning_parser": "auto", "tool_call_parser": "auto"}


def load_template(args: ServerArgs, config: ModelConfig, encoder: TextEncoder) -> ChatTemplate:
    """Raises `ChatError` if the model has none that works, and `StartupError` if the flags are at fault."""
    if "DeepseekV41ForCausalLM" in config.architectures and args.chat_template is None:
        return DeepseekV41Template(encoder, config.image_token_id, args.developer_role)
    if asked := [flag_name(name) for name, plain in PLAIN_CHAT.items() if getattr(args, name) != plain]:
        raise StartupError(f"{', '.join(asked)}: reasoning and tool calls need DeepSeek-V4.1's own chat template.")
    assert config.tokenizer_file
    folder = config.tokenizer_file.parent
    if (source := find_template(args.chat_template, folder)) is None:
        raise ChatError("This model has no chat template. Use /generate or /v1/completions, or --chat-template FILE.")
    try:
        return JinjaTemplate(source, special_tokens(folder), encoder, args.developer_role)
    except ChatError as error:
        if args.chat_template:
            raise StartupError(f"--chat-template {args.chat_template}: {error}") from None
        raise
