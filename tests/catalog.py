"""Every transformation, as a factory and its plain arguments. The contract suites run them all."""

import jax
import optax

import funclip


def grouped(max_norm, track_leaves=False):
    """The first leaf has a clipper of its own."""
    clippers = {
        "first": funclip.adagc(max_norm=max_norm),
        "rest": funclip.clip_by_global_norm(max_norm),
    }
    return funclip.clip_by_group(clippers, _first_and_rest, track_leaves=track_leaves)


def _first_and_rest(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(["rest" if i else "first" for i in range(len(leaves))])


CLIPPERS = {
    "global": (funclip.clip_by_global_norm, (1.0,)),
    "leaf": (funclip.clip_by_leaf_norm, (1.0,)),
    "value": (funclip.clip_by_value, (0.5,)),
    "autoclip": (funclip.autoclip, ()),
    "zclip": (funclip.zclip, ()),
    "adagc": (funclip.adagc, ()),
    "unitwise": (funclip.adaptive_grad_clip, (0.1,)),
}
EVERY = CLIPPERS | {"groups": (grouped, (1.0,))}


def make(name, **options):
    factory, arguments = EVERY[name]
    return factory(*arguments, **options)


def adaptive():
    return funclip.clip_by_global_norm(optax.chain(optax.ema(0.9), optax.scale(0.8)))
