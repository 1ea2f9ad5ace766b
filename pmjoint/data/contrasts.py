"""Which levels of each factor get a column, so that a formula's matrix has full rank.

A factor's indicators span the constant and its contrasts with the reference. A term therefore
spans one *effect* for each subset of its factors: ``a:b`` spans 1, a, b and a × b. Each term is
given columns for just those effects that the intercept and the earlier terms lack.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from pmjoint.data.expressions import Expression
from pmjoint.data.formula import Term

Effect = frozenset[Expression]


class Product(NamedTuple):
    """Every product of one column from each of ``parts``.

    The factors in ``with_reference`` have a column for each level; other factors lack the first.
    """

    parts: Term
    with_reference: frozenset[Expression]


def full_rank_products(terms: Sequence[Term], factors: Collection[Expression]) -> Iterator[Product]:
    """The products that code ``terms``, whose parts are numeric unless they are in ``factors``."""
    spanned: set[Effect] = {frozenset()}
    for term in terms:
        own = [part for part in term if part in factors]
        numeric = frozenset(term) - frozenset(own)
        products = []
        for effect in _effects(numeric, own):
            if effect in spanned:
                continue
            # Keeping a factor's reference spans the effect both with and without that factor.
            whole: list[Expression] = []
            for factor in own:
                if factor not in effect and spanned.isdisjoint(_effects(effect, [*whole, factor])):
                    whole.append(factor)
            spanned.update(_effects(effect, whole))
            parts = tuple(part for part in term if part in effect or part in whole)
            products.append(Product(parts, frozenset(whole)))
        yield from sorted(products, key=lambda product: len(product.parts))


def _effects(base: Effect, optional: Sequence[Expression]) -> list[Effect]:
    """``base`` with each subset of ``optional``, smallest first."""
    sizes = range(len(optional) + 1)
    return [base.union(subset) for size in sizes for subset in combinations(optional, size)]
