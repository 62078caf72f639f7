"""Random numbers as a pure function of (seed, step, chain, slot).

Nothing is split or carried, so the noise cannot depend on how chains are tiled over cores or
devices, or on where a run is cut.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax import lax

from jaxmh.base.arrays import Array, host_view, key_as_words, namespace
from jaxmh.base.threefry import Words, made_once, threefry

FIXED_WORDS = (np.uint32(0), np.uint32(0))  # where any key will do

_SHARED_CHAIN = np.array([0xFFFFFFFF], np.uint32)
_STEP_STRIDE = np.uint32(0x9E3779B9)  # odd, so distinct steps get distinct hash keys
_BRANCH_STRIDE = np.uint32(0x85EBCA6B)
_TAG = np.uint32(0x6A786D68)  # keeps our noise apart from `jax.random.split` of the same key

# Taylor coefficients of sin(πt/2) and cos(πt/2), exact to float32 on [-1, 1].
_TAYLOR = [(-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n) for n in range(13)]


def _key_words(key: Any) -> Array:
    words = host_view(key_as_words(key))
    if getattr(words, "dtype", None) != np.uint32 or words.shape not in ((2,), (4,)):
        got = f"an array of shape {key.shape}" if getattr(key, "shape", ()) else repr(key)
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), but got {got}.")
    return words if len(words) == 2 else namespace(words).stack(threefry(words[:2], words[2:]))


def seed_from(key: Any) -> Array:
    """Two well-mixed uint32 words. Runs from neighbouring keys then share no step's noise."""
    words = _key_words(key)
    return namespace(words).stack(threefry((words[0], words[1]), (_TAG, _TAG)))


def add_steps(step: Array, count: Any) -> Array:
    """Advance a 64-bit step count held as (low, high) uint32 words."""
    xp = namespace(step, count)
    if xp is np:
        low, high = step.tolist()
        return np.array(divmod(low + int(count) + (high << 32), 2**32)[::-1]).astype(np.uint32)
    low = step[:1] + xp.asarray(count).astype(np.uint32)
    return xp.concatenate([low, step[1:] + (low < step[:1]).astype(np.uint32)])


def _polynomial(coefficients: list[float], x: Array) -> Array:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _unit(word: Array) -> Array:
    """Uniform on (0, 1], with 31 bits of resolution near zero."""
    return ((word >> 1).astype(np.int32).astype(np.float32) + 0.5) * 2.0**-31


def _centred(word: Array) -> Array:
    """Uniform on (-1, 1), exactly symmetric."""
    return ((word.view(np.int32) >> 8).astype(np.float32) + 0.5) * 2.0**-23


def _direction(word: Array) -> Words:
    """A uniform point on the unit circle. XLA's own sine costs more than the hash."""
    t = _centred(word)
    sine, cosine = t * _polynomial(_TAYLOR[1::2], t * t), _polynomial(_TAYLOR[::2], t * t)
    return sine, namespace(word).where((word & 1) == 0, cosine, -cosine)


def _box_muller(first: Array, second: Array) -> Words:
    xp = namespace(first)
    radius = xp.sqrt(-2 * xp.log(_unit(first)))
    sine, cosine = _direction(second)
    return radius * sine, radius * cosine


class Stream:
    """The noise of one step for some chains. Every call draws fresh float32 numbers.

    Results have the chain axis last. With NumPy arguments the work is done in NumPy.
    For a `noisy` target, each move also draws a key for its estimate.
    """

    def __init__(self, seed: Array, step: Array, chains: Array, noisy: bool = False) -> None:
        self.noisy = noisy
        self._key = (seed[:1] + step[:1] * _STEP_STRIDE, seed[1:] + step[1:])
        self._chains, self.step_word = chains, step[0]
        self.active: Array = None  # if set, only these chains may accept a move
        self._xp = namespace(seed, step, chains)
        self._next_slot = 0

    def fork(self, branch: Array) -> Self:
        """An independent stream for each nonzero uint32 `branch`, which may be traced."""
        forked = copy.copy(self)
        forked._key = (self._key[0], self._key[1] + branch * _BRANCH_STRIDE)
        return forked

    @contextlib.contextmanager
    def only_for(self, chains: Array) -> Iterator[None]:
        outer = self.active
        self.active = chains if outer is None else chains & outer
        yield
        self.active = outer

    def _hash(self, rows: int, chains: Array) -> Words:
        slots = self._xp.arange(rows, dtype=np.uint32) + np.uint32(self._next_slot)
        self._next_slot += rows
        return threefry((self._key[0][0], self._key[1][0]), (slots[:, None], chains[None, :]))

    def _two_per_hash(self, rows: int, convert: Callable[[Array, Array], Words]) -> Array:
        first, second = convert(*self._hash((rows + 1) // 2, self._chains))
        if rows == 1:
            return first
        if self._xp is not np:
            first, second = made_once(first, second)
        return self._xp.concatenate([first, second[: rows // 2]])

    def words(self) -> Words:
        """64 random bits for each chain."""
        high, low = self._hash(1, self._chains)
        return high[0], low[0]

    def uniform(self) -> Array:
        """One number on (0, 1] for each chain, with 63 bits of resolution near zero."""
        high, low = self.words()
        return (high.astype(np.float32) + _unit(low)) * 2.0**-32

    def log_uniform(self, rows: int) -> Array:
        """At least `rows` thresholds for the accept step, two to a word.

        Each uniform has 16 leading bits of its own, and all share the rest. Every
        one is exact, and any two accept steps covary by less than 2**-32.
        """
        words = self._hash((rows + 1) // 2, self._chains)[0]
        words, rest = lax.optimization_barrier((words, self.shared_uniform()))
        halves = [
            half.astype(np.int32).astype(np.float32) for half in (words >> 16, words & 0xFFFF)
        ]
        return lax.concatenate([lax.log((half + rest) * 2.0**-16) for half in halves], 0)

    def shared_uniform(self) -> Array:
        """One number on (0, 1], the same for all chains wherever they run."""
        return _unit(self._hash(1, _SHARED_CHAIN)[0][0, 0])

    def centred_uniform(self, rows: int) -> Array:
        return self._two_per_hash(rows, lambda a, b: (_centred(a), _centred(b)))

    def normal(self, rows: int) -> Array:
        return self._two_per_hash(rows, _box_muller)

    def student_t(self, rows: int, df: Array) -> Array:
        """Independent Student-t numbers, by Bailey's polar method."""
        xp = self._xp
        first, second = self._hash(rows, self._chains)
        df = df.astype(np.float32)
        return xp.sqrt(df * xp.expm1(-2 / df * xp.log(_unit(first)))) * _direction(second)[0]


def stream_from(key: Any, noisy: bool) -> Stream:
    """The noise for one step of one chain."""
    return Stream(_key_words(key), np.array([_TAG, _TAG]), np.zeros(1, np.uint32), noisy)


def stream_aside(seed: Array, step: Array, count: int) -> Stream:
    """Noise for `count` chains between two steps, which no step shares."""
    return Stream(seed, ~step, np.arange(count, dtype=np.uint32))


def as_key(words: Words) -> jax.Array:
    """A key for a user's `draw`, from `Stream.words`."""
    return jax.random.wrap_key_data(jax.numpy.stack(words, axis=-1), impl="threefry2x32")


@functools.cache
def example_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(as_key, FIXED_WORDS)


def integer_below(words: Words, bound: Array) -> Array:
    """A uniform integer in [0, bound): the top word of `words` times `bound`."""
    high, low = words
    bound = jax.numpy.broadcast_to(bound, high.shape).astype(np.uint32)
    middle = high * bound
    carry = middle + lax.mulhi(low, bound) < middle
    return (lax.mulhi(high, bound) + carry.astype(np.uint32)).astype(np.int32)
