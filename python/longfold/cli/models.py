"""Find a model, turn text into its tokens, and load its weights last of all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longfold.cli.options import WEIGHT_TYPES, type_name
from longfold.cli.output import CommandError, progress, stderr

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Stands for each message while the chat template is rendered.
_MESSAGE = "\0"
_LONGEST_CONTEXT = 1 << 20  # For a model that names none.

Turn = tuple[str, list[int]]  # A question, and the tokens of its answer.


class ModelUnavailableError(CommandError):
    """The model cannot be had, or the packages that run it."""


class Checkpoint:
    """A model by its name. Opening it reads its configuration and tokenizer, not its weights."""

    def __init__(self, name: str) -> None:
        for package in ("torch", "transformers"):
            if find_spec(package) is None:
                raise ModelUnavailableError(f"running a model needs {package}: pip install 'longfold[transformers]'")
        self.name = name
        with progress(f"Opening {name}"):
            self._hub_problem = None if Path(name).is_dir() else _hub_problem(name)
            if self._hub_problem and not _is_downloaded(name):  # Transformers takes seconds to import and say so.
                raise ModelUnavailableError(f"cannot load {name}: {self._hub_problem}")

            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            with self._fetching() as options:
                self.config = transformers.AutoConfig.from_pretrained(name, **options)
            self._saved_dtype: Any = self.config.dtype or self.config.get_text_config().dtype
            self.config = self.config.get_text_config()
            with self._fetching() as options:
                self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
        if not self._encode("a"):  # Without its files, Transformers makes a tokenizer that has no vocabulary.
            raise ModelUnavailableError(f"cannot load {name}: it has no tokenizer files")
        self.context_length: int = getattr(self.config, "max_position_embeddings", None) or _LONGEST_CONTEXT

    def load(self, dtype: str, device: str = "cpu") -> "PreTrainedModel":
        """Takes the values of `--dtype` and `--device`."""
        import transformers

        from longfold.cli import placement

        target = placement.model_device(device)
        weight_type = placement.fast_dtype(self._saved_dtype, target) if dtype == "auto" else WEIGHT_TYPES[dtype]
        if stderr.is_terminal:  # Its bars know the sizes of the downloads.
            transformers.logging.enable_progress_bar()
        with self._fetching() as options:
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, config=self.config, dtype=weight_type, output_loading_info=True, **options
            )
        model: PreTrainedModel = loaded[0]
        if missing := loaded[1]["missing_keys"]:  # Transformers fills them with random numbers.
            raise ModelUnavailableError(f"cannot load {self.name}: it has no weights for {min(missing)}")
        placement.place(model, target, may_stay=device == "auto")
        return model

    @staticmethod
    def placement_of(model: "PreTrainedModel") -> dict[str, str]:
        """As `--json` prints it."""
        return {"dtype": type_name(str(model.dtype)), "model_device": str(model.device)}

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`. Of a text far longer than the context, only a start that is still too long."""
        size = 8 * self.context_length
        while True:
            token_ids = self._encode(text[:size])
            if size >= len(text) or len(token_ids) > 2 * self.context_length:
                return token_ids
            size *= 2

    def start_of_text(self) -> list[int]:
        """The beginning-of-text token, for models that expect one."""
        first = self.tokenizer("a").input_ids[:1]
        return first if first == [self.tokenizer.bos_token_id] and first != self._encode("a") else []

    def frame_question(self, question: str, earlier: Sequence[Turn] = ()) -> tuple[list[int], list[int]]:
        """The tokens that go before and after a document, to ask about it after some earlier turns."""
        questions, answers = [*(each for each, _ in earlier), question], [answer for _, answer in earlier]
        if self.tokenizer.chat_template:
            questions[0] = f"\n\nAnswer from the text above. {questions[0]}"
            before, *gaps = self._around_messages(len(questions) + len(answers))
        else:
            questions = [f"\n\nQuestion: {each}\nAnswer:" for each in questions]
            before, gaps = self.start_of_text(), [[]] * (len(questions) + len(answers))
        messages = [each for pair in zip(map(self._encode, questions), [*answers, []], strict=True) for each in pair]
        return before, [token for message, gap in zip(messages, gaps, strict=False) for token in message + gap]

    def _around_messages(self, count: int) -> list[list[int]]:
        """The tokens that the chat template puts before, between and after so many messages."""
        messages = [{"role": ("user", "assistant")[index % 2], "content": _MESSAGE} for index in range(count)]
        chat = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        if chat.count(_MESSAGE) != count:
            raise CommandError(f"the chat template of {self.name} does not keep each message of a conversation once")
        return [self.tokenizer.encode(part, add_special_tokens=False) for part in chat.split(_MESSAGE)]

    def _encode(self, text: str) -> list[int]:
        """A text that spells a special token, such as the end of a turn, stays text."""
        token_ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return token_ids

    @contextmanager
    def _fetching(self) -> Iterator[dict[str, Any]]:
        """Yield the options of `from_pretrained`, and report its failure in one line."""
        try:
            yield {"local_files_only": self._hub_problem is not None, "trust_remote_code": False}
        except MemoryError:
            raise
        except Exception as error:  # The hub client, safetensors and the tokenizers share no narrower type.
            first_line = str(error).strip().partition("\n")[0]
            reason = self._hub_problem if self._hub_problem and isinstance(error, OSError) else first_line
            raise ModelUnavailableError(f"cannot load {self.name}: {reason}") from error


def _is_downloaded(name: str) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(name, "config.json"), str)
    except errors.HFValidationError:
        return False


def _hub_problem(name: str) -> str | None:
    """Why the hub cannot supply `name`, if so. This asks once, where a download would retry for minutes."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HFValidationError:
        return "there is no such folder, and it is not a model's name"
    except errors.OfflineModeIsEnabled:
        return "it is not on this machine, and HF_HUB_OFFLINE is set"
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (401, 403, 404):
            return "there is no such folder, and the model hub has no such model or does not grant access to it"
        return f"it is not on this machine, and the model hub answered with status {error.response.status_code}"
    except Exception as error:  # The hub client passes on its HTTP library's own errors.
        return f"it is not on this machine, and the model hub cannot be reached ({type(error).__name__})"
    return None
