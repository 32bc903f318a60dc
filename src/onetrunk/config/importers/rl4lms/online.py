"""RL4LMs' PPO, NLPO, A2C and TRPO, which count tokens where onetrunk counts sequences."""

import math
from typing import Any

from onetrunk.config.importers import generation
from onetrunk.config.importers.conversion import Keys, drop_empty, tidy

_POLICIES = {
    f"{mask}{kind}_lm_actor_critic_policy": kind
    for mask in ("", "maskable_")
    for kind in ("causal", "seq2seq")
}
_MASKS = {"learned_top_p": "top_p", "learned_top_k": "top_k", "topk": "own top_k"}


def convert_online(keys: Keys, name: str) -> dict[str, Any]:
    keys.require("reward_fn", "train_evaluation")
    alg, judging = keys.section("alg"), keys.section("train_evaluation")
    args, policy = alg.section("args"), _read_policy(alg)
    judging.require("n_iters")
    args.needless("verbose", "onetrunk always shows its progress")
    rollouts, evaluation = _convert_generation(keys, policy)
    length = rollouts["max_new_tokens"]
    method = {
        "name": name,
        **_convert_sizes(keys.section("env"), args, length, name),
        **_convert_kl(alg.section("kl_div"), length),
        **_convert_losses(args, name),
    }
    if rollouts.get("min_new_tokens", 0) < length:
        policy.section("generation_kwargs").note(
            "max_new_tokens",
            f"sizes and the KL target assume responses of {length} tokens. For shorter ones, raise "
            "method.rollouts and method.batch_size, and lower method.kl.target, in proportion",
        )
    if name == "nlpo":
        method["mask"] = _convert_mask(policy)
    return {
        "model": {"name": policy.text("model_name", "")},
        "data": _convert_limit(keys, policy),
        "method": method,
        "generation": rollouts,
        "evaluation": {"generation": generation.diff_evaluation(rollouts, evaluation)},
        "optimizer": _convert_optimizer(args, policy, name),
        "run": drop_empty(
            steps=judging.count("n_iters", None),
            seed=args.count("seed", None, least=0),
            eval_every=judging.count("eval_every", None),
            save_every=judging.count("save_every", 20),
        ),
    }


def _read_policy(alg: Keys) -> Keys:
    alg.require("policy")
    policy = alg.section("policy")
    policy.choice("id", _POLICIES, "causal_lm_actor_critic_policy")
    policy.needless("id", "alg.id and the model say what kind of policy it is")
    args = policy.section("args")
    args.require("model_name")
    is_loss = args.switch("apply_model_parallel", False)
    args.leave_out(
        "apply_model_parallel", "a run uses one device unless distributed.processes is set", is_loss
    )
    return args


def _convert_generation(keys: Keys, policy: Keys) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the generation settings for training, and those for evaluation."""
    env, kwargs = keys.section("env").section("args"), policy.section("generation_kwargs")
    env.needless("context_start_token", "the model names its decoder's first token")
    is_loss = not env.switch("terminate_on_eos", False)
    env.leave_out("terminate_on_eos", "a response always ends at EOS", is_loss)
    is_loss = env.number("priority_scale", 0) != 0
    env.leave_out("priority_scale", "all prompts are drawn equally often", is_loss)

    episode = env.count("max_episode_length", None)
    rollouts = evaluation = generation.convert_decoding(kwargs, new_tokens=episode or 512)
    if episode not in (None, length := rollouts["max_new_tokens"]):
        env.lost("max_episode_length", f"it disagrees with max_new_tokens, {length}")
    if "generation_kwargs" in (judging := keys.section("train_evaluation")):
        evaluation = generation.convert_decoding(
            judging.section("generation_kwargs"), new_tokens=length
        )
    judging.value("generation_kwargs")
    return generation.force_sampling(kwargs, rollouts), evaluation


def _convert_limit(keys: Keys, policy: Keys) -> dict[str, Any]:
    env, tokenizer = keys.section("env").section("args"), keys.section("tokenizer")
    side = env.choice("prompt_truncation_side", generation.SIDES, "left")
    if policy.choice("prompt_truncation_side", generation.SIDES, "left") != side:
        policy.note("prompt_truncation_side", f"as in training, a long prompt loses its {side}")
    for name in ("truncation_side", "max_length"):
        tokenizer.needless(name, "env.args says how prompts are cut")
    return drop_empty(max_prompt_tokens=env.count("max_prompt_length", None), truncate=side)


def _convert_sizes(env: Keys, args: Keys, length: int, name: str) -> dict[str, Any]:
    """Convert counts of tokens to counts of responses, each taken to have its full `length`."""
    steps, envs = args.count("n_steps", 5 if name == "a2c" else 2048), env.count("n_envs", 1)
    rollouts = max(round(steps * envs / length), 1)
    args.note(
        "n_steps",
        f"{steps} tokens x {envs} (env.n_envs) became {rollouts} rollouts of {length} tokens",
    )
    if name == "a2c":
        return {"rollouts": rollouts}
    tokens = args.count("batch_size", 128 if name == "trpo" else 64)
    epochs = args.count("n_critic_updates" if name == "trpo" else "n_epochs", 10)
    batch_size = min(max(round(tokens / length), 1), rollouts)
    ours, theirs = (epochs * math.ceil(n) for n in (rollouts / batch_size, steps * envs / tokens))
    change = f", so a step has {ours} updates in place of {theirs}" * (ours != theirs)
    args.note("batch_size", f"{tokens} tokens became {batch_size} x {length}{change}")
    return {"rollouts": rollouts, "batch_size": batch_size, "update_epochs": epochs}


def _convert_kl(kl_div: Keys, length: int) -> dict[str, Any]:
    kl_div.require("coeff")
    coef, target = kl_div.number("coeff", 0), kl_div.number("target_kl", None)
    section: dict[str, Any] = {"kl": {"coef": coef}}
    if coef == 0:
        kl_div.needless("target_kl", "a penalty that starts at 0 stays there")
    elif target is not None:
        section["kl"]["target"] = whole = tidy(target * length)
        kl_div.note("target_kl", f"{target:g} nats a token became {whole:g} for {length} tokens")
    if kl_div.switch("norm_reward", False):
        section["score_scaling"] = "running"
        kl_div.note("norm_reward", "scores are divided by their running spread, and not centred")
    return section


def _convert_losses(args: Keys, name: str) -> dict[str, Any]:
    is_a2c = name == "a2c"
    section = {
        "critic": "separate",
        "gamma": args.number("gamma", 0.99),
        "gae_lambda": args.number("gae_lambda", 1.0 if is_a2c else 0.95),
        "whiten_advantages": args.switch("normalize_advantage", not is_a2c),
    }
    if name == "trpo":
        return section | _convert_trust_region(args)
    section["value_coef"] = 2 * args.number("vf_coef", 0.5)  # onetrunk halves the squared error
    section["entropy_coef"] = args.number("ent_coef", 0.0)
    if is_a2c:
        return section
    section["ratio_clip"] = args.number("clip_range", 0.2)
    section["value_clip"] = args.number("clip_range_vf", None)
    if section["value_clip"] is not None:
        args.note("clip_range_vf", "the larger of the clipped and the plain error counts")
    return section | drop_empty(update_kl_target=args.number("target_kl", None))


def _convert_trust_region(args: Keys) -> dict[str, Any]:
    is_loss = args.count("sub_sampling_factor", 1) > 1
    args.leave_out("sub_sampling_factor", "a step learns from all of its rollouts", is_loss)
    return {
        "max_kl": args.number("target_kl", 0.01),
        "cg_steps": args.count("cg_max_steps", 15),
        "cg_damping": args.number("cg_damping", 0.1),
        "line_search_steps": args.count("line_search_max_iter", 10),
        "line_search_shrink": args.number("line_search_shrinking_factor", 0.8),
    }


def _convert_mask(policy: Keys) -> dict[str, Any]:
    policy.require("top_mask")
    kind = policy.choice("mask_type", _MASKS, "learned_top_k")
    every = policy.count("target_update_iterations", 1000)
    if kind == "top_p":
        size = {
            "top_p": policy.number("top_mask", None),
            "min_tokens": policy.count("min_tokens_to_keep", 100),
        }
    else:
        size = {"top_k": policy.count("top_mask", None)}
        policy.needless("min_tokens_to_keep", "the mask has top_mask tokens")
    if kind == "own top_k":
        every = 1  # so the copy is the policy whenever it samples
        policy.needless("target_update_iterations", "this mask is the policy's own")
    return size | {"refresh_every": every, "in_evaluation": True}


def _convert_optimizer(args: Keys, policy: Keys, name: str) -> dict[str, Any]:
    kwargs = policy.section("optimizer_kwargs")
    if name == "a2c" and args.switch("use_rms_prop", True):
        args.note("use_rms_prop", "the optimizer is AdamW, not RMSprop")
    args.lost("rms_prop_eps", "the optimizer is AdamW")
    kwargs.needless("lr", "alg.args.learning_rate takes its place")
    return {
        "lr": args.number("learning_rate", {"a2c": 7e-4, "trpo": 1e-3}.get(name, 3e-4)),
        "value_head_lr_scale": 1,
        "betas": kwargs.value("betas", [0.9, 0.999]),
        **drop_empty(eps=kwargs.number("eps", None)),
        "weight_decay": policy.number("weight_decay", 1e-6),
        "max_grad_norm": None if name == "trpo" else args.number("max_grad_norm", 0.5),
    }
