"""A request as the scheduler and the memory see it."""

import dataclasses

from infer.chat.pictures import View


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """The tokens of one request, and how far the device has been told to compute them.

    A step is scheduled before the last one's tokens have been read, so `length` can exceed
    `len(tokens)`.
    """

    tokens: list[int]  # The prompt, and the new tokens that have been read.
    end: int  # It stops at this length.
    logits_from: int  # The logits from this position on are wanted, not only the last one's.
    may_burst: bool = True
    may_draft: bool = True
    rope_length: int = 0  # Its keys depend on this as well as on its tokens.
    views: tuple[View, ...] = ()  # Of its pictures, in order. Its keys depend on these too.
    length: int = 0  # The number of tokens, with those that are scheduled but unread.
    computed: int = 0  # The states of the tokens before this are cached, or scheduled to be.
    replayed: int = 0  # Accepted tokens of a draft, which recurrent layers have yet to take in.
    has_drawn: bool = False  # Whether its latest span drew a token, which a drafting head follows.
    reused: int = 0  # The tokens that the prefix cache had when it was last admitted.
    offset: int = 0  # Tokens before this have slid out of the context.
    slot: int | None = None  # Its index in the device's per-sequence arrays, while it runs.
    # `Memory` fills in these two.
    page_keys: list[bytes] = dataclasses.field(default_factory=list)
    same_pages_until: int = 0  # Up to this length, it has no page to take, to share or to free.

    def __post_init__(self) -> None:
        self.length = len(self.tokens)

    def views_between(self, start: int, end: int) -> list[View]:
        if not self.views or start >= self.views[-1].end:
            return []
        return [view for view in self.views if view.start < end and start < view.end]

    def view_across(self, position: int) -> View | None:
        """Returns the view that a cut before this position would divide."""
        return next(iter(self.views_between(position, position)), None)

    @property
    def is_decoding(self) -> bool:
        return self.computed + self.replayed + 1 == self.length
