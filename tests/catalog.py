"""Every transformation, as a factory and its plain arguments. The contract suites run them all."""

import optax

import funclip

CLIPPERS = {
    "global": (funclip.clip_by_global_norm, (1.0,)),
    "leaf": (funclip.clip_by_leaf_norm, (1.0,)),
    "value": (funclip.clip_by_value, (0.5,)),
    "autoclip": (funclip.autoclip, ()),
    "zclip": (funclip.zclip, ()),
    "adagc": (funclip.adagc, ()),
    "unitwise": (funclip.adaptive_grad_clip, (0.1,)),
}


def make(name, **options):
    factory, arguments = CLIPPERS[name]
    return factory(*arguments, **options)


def adaptive():
    return funclip.clip_by_global_norm(optax.chain(optax.ema(0.9), optax.scale(0.8)))
