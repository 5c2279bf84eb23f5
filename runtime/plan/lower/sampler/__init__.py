"""The kernels that draw one request's next token, with settings that they read from the device.

A draw is the greatest score plus Gumbel noise among the tokens that the filters keep. Four launches find it:

1. `scan` finds the best score of each split of the vocabulary, which is all that a greedy request needs.
2. `histogram` counts and weighs each split's tokens by their gap below the row's best score.
3. `draw` finds the bins in which the cut lies. It draws from the tokens above them, and lists the tokens in them.
4. `finish` finds the exact cut in that list, if one of its tokens would win, and reports the token.

With drafted tokens they draw for each row of logits, and `accept` keeps the drafts that equal those draws. The noise
follows from the seed and the position, so the tokens are those that drawing them one at a time gives.
"""

from runtime.plan.lower.sampler.kernels import Drafts, SamplerCall, add_sampler
from runtime.plan.lower.sampler.layout import RESULT_WORDS, request_buffers

__all__ = ["RESULT_WORDS", "Drafts", "SamplerCall", "add_sampler", "request_buffers"]
