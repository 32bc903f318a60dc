"""RL4LMs' task files. The expected values are worked out by hand."""

import pytest

from onetrunk.compat import rewards
from onetrunk.config.importers.rl4lms.task import convert_rl4lms
from onetrunk.config.load import load_config
from onetrunk.core.errors import UsageError
from test_convert_trlx import changed

MASK = {"mask_type": "learned_top_p", "top_mask": 0.8, "target_update_iterations": 7}
PREFIXED = {"template": "in {{short}}: {prompt}"}
TRAINING_ARGS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 4,
    "logging_steps": 30,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 6,
    "save_total_limit": 1,
}


def task(name="ppo", **changes):
    generation = {"do_sample": True, "min_length": 2, "max_new_tokens": 10}
    config = {
        "tokenizer": {"model_name": "owner/words", "padding_side": "left"},
        "datapool": {"id": "cnn_daily_mail", "args": {"prompt_prefix": "in {short}: "}},
        "train_evaluation": {"eval_batch_size": 8, "metrics": [{"id": "chrf", "args": {}}]},
    }
    if name == "supervised":
        alg = {"model_name": "owner/model", "model_type": "causal", "training_args": TRAINING_ARGS}
        return changed(
            config | {"alg": {"id": name, "generation_kwargs": generation, **alg}}, changes
        )
    policy = {"model_name": "owner/model", "generation_kwargs": generation}
    config["train_evaluation"] |= {"n_iters": 9, "eval_every": 3}
    config |= {
        "reward_fn": {"id": "rouge", "args": {"rouge_type": "rouge2"}},
        "env": {
            "n_envs": 4,
            "args": {"max_prompt_length": 30, "max_episode_length": 10, "terminate_on_eos": True},
        },
        "alg": {
            "id": name,
            "args": {"n_steps": 32, "vf_coef": 0.2}
            | ({} if name == "a2c" else {"batch_size": 28, "n_epochs": 2}),
            "kl_div": {"coeff": 0.05, "target_kl": 0.07},
            "policy": {
                "id": "maskable_" * (name == "nlpo") + "causal_lm_actor_critic_policy",
                "args": policy | (MASK if name == "nlpo" else {}),
            },
        },
    }
    return changed(config, changes)


def checked(name="ppo", **changes):
    conversion = convert_rl4lms(task(name, **changes))
    return load_config(conversion.sections), "\n".join(conversion.changes)


def test_trpo_keeps_its_trust_region_and_its_critics_epochs():
    args = {"n_steps": 32, "target_kl": 0.03, "cg_max_steps": 4, "n_critic_updates": 3}
    config, notes = checked("trpo", alg__args=args | {"sub_sampling_factor": 2})
    method = config.method
    assert (method.name, method.max_kl, method.cg_steps) == ("trpo", 0.03, 4)
    assert (method.rollouts, method.batch_size, method.update_epochs) == (13, 13, 3)
    assert (config.optimizer.lr, config.optimizer.max_grad_norm) == (1e-3, None)
    assert "sub_sampling_factor" in notes


def entries(section):
    return [entry.model_dump(exclude_defaults=True) for entry in section]


def test_tokens_become_sequences():
    config, notes = checked()
    method = config.method
    # 32 x 4 tokens are 12.8 responses of 10, and a batch of 28 tokens is 2.8.
    assert (method.rollouts, method.batch_size, method.update_epochs) == (13, 3, 2)
    assert (method.kl.coef, method.kl.target) == (0.05, 0.7)
    assert method.value_coef == 0.4  # on half the squared error
    assert "32 tokens x 4 (env.n_envs) became 13 rollouts of 10 tokens" in notes
    assert "26 updates in place of 64" in checked(alg__args__batch_size=4)[1]
    assert (config.run.steps, config.run.eval_every, config.run.save_every) == (9, 3, 20)


def test_sizes_stay_within_what_onetrunk_takes():
    method = checked(alg__args={"n_steps": 1, "batch_size": 64})[0].method
    assert (method.rollouts, method.batch_size) == (1, 1)
    assert checked(alg__kl_div__coeff=0)[0].method.kl.target is None


def test_absent_keys_have_rl4lms_defaults_and_not_ours():
    config, _ = checked(alg__args={}, alg__kl_div={"coeff": 0.1})
    method, optimizer = config.method, config.optimizer
    assert (method.rollouts, method.batch_size, method.update_epochs) == (819, 6, 10)
    assert (method.gamma, method.value_coef, method.value_clip) == (0.99, 1, None)
    assert (method.kl.target, method.critic) == (None, "separate")
    assert (optimizer.lr, optimizer.max_grad_norm, optimizer.betas) == (3e-4, 0.5, (0.9, 0.999))
    assert (config.generation.top_k, config.generation.min_new_tokens) == (50, 2)
    assert (config.data.truncate, config.model.tokenizer) == ("start", "owner/words")


def test_the_two_target_kls_are_told_apart():
    method = checked(alg__args__target_kl=0.02)[0].method
    assert (method.update_kl_target, method.kl.target) == (0.02, 0.7)


def test_a2c_makes_one_update():
    config, notes = checked("a2c")
    method = config.method
    assert (method.rollouts, method.batch_size, method.update_epochs) == (13, 13, 1)
    assert (method.gae_lambda, method.whiten_advantages, method.value_coef) == (1, False, 0.4)
    assert "not RMSprop" in notes


@pytest.mark.parametrize(
    ("kind", "size", "expected"),
    [
        ("learned_top_p", 0.8, (0.8, None, 100, 7)),
        (None, 30, (None, 30, 30, 7)),
        ("topk", 200, (None, 200, 100, 1)),
    ],
)
def test_masks(kind, size, expected):
    changes = {"alg__policy__args__mask_type": kind, "alg__policy__args__top_mask": size}
    mask = checked("nlpo", **changes)[0].method.mask
    assert (mask.top_p, mask.top_k, mask.min_tokens, mask.refresh_every) == expected
    assert mask.in_evaluation


def test_evaluation_replaces_the_settings_of_rollouts():
    kwargs = {"num_beams": 4, "length_penalty": 0.6}
    beams = checked(train_evaluation__generation_kwargs=kwargs)[0].evaluation_generation
    assert (beams.beams, beams.length_penalty, beams.temperature) == (4, 0.6, 0)
    assert (beams.min_new_tokens, beams.max_new_tokens) == (0, 10)
    kwargs = {"do_sample": True, "top_k": 0, "temperature": 0.7}
    sampled = checked(train_evaluation__generation_kwargs=kwargs)[0].evaluation_generation
    assert (sampled.top_k, sampled.temperature) == (None, 0.7)


def test_the_episode_gives_the_length_where_nothing_else_does():
    changes = {"alg__policy__args__generation_kwargs": {"do_sample": True}}
    config, _ = checked(env__args__max_episode_length=16, **changes)
    assert (config.generation.max_new_tokens, config.method.rollouts) == (16, 8)


def test_supervised():
    config, _ = checked("supervised", tokenizer__max_length=64)
    assert (config.method.name, config.method.batch_size) == ("sft", 6)
    assert (config.run.epochs, config.run.eval_every, config.run.keep_checkpoints) == (4, 30, 1)
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.schedule, optimizer.warmup_steps) == (1e-4, "constant", 6)
    assert (config.data.max_prompt_tokens, config.generation.top_k) == (64, 50)
    args = {"max_steps": 50, "warmup_ratio": 0.1, "bf16": True, "report_to": "wandb"}
    config, _ = checked("supervised", alg__training_args=args)
    assert (config.run.steps, config.run.epochs, config.optimizer.warmup_steps) == (50, None, 5)
    assert (config.model.precision, config.trackers[0].name) == ("bf16", "wandb")


JUDGE = {"model_name": "owner/judge", "label_ix": 0}
PARENT = {"metric": "parent", "source": "raw_table"}
OURS = "onetrunk.compat.rewards"


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("rouge", {"rouge_type": "rougeLsum"}, [{"metric": "rougeLsum"}]),
        ("rouge_combined", {}, [{"metric": f"rouge{n}", "weight": 1 / 3} for n in "12L"]),
        ("meteor", {"shaping_fn": "chrf"}, [{"metric": "meteor"}, {"metric": "chrf"}]),
        ("meteor", {"shaping_fn": "parent"}, [{"metric": "meteor"}, PARENT]),
        (
            "bleurt",
            {"checkpoint": "bleurt-tiny-512"},
            [{"metric": "bleurt", "model": "Elron/bleurt-tiny-512"}],
        ),
        (
            "spider",
            {"cider_coeff": 0.07, "shaping_fn": "common_gen_repeat_penalty_batched"},
            [{"metric": "cider", "weight": 0.7}, {"function": f"{OURS}:common_gen_repeat_penalty"}],
        ),
        ("increasing_numbers", {"min_tokens": 20}, [{"function": f"{OURS}:increasing_numbers"}]),
        (
            "increasing_numbers",
            {"min_tokens": 6},
            [{"function": f"{OURS}:increasing_numbers", "args": {"min_tokens": 6}}],
        ),
        ("sentences_with_dates", {}, [{"function": f"{OURS}:sentences_with_dates"}]),
        ("bleu", {}, [{"metric": "bleu", "tokenize": "none"}]),
        (
            "bert_score",
            {"language": "de"},
            [{"metric": "bertscore", "model": "google-bert/bert-base-multilingual-cased"}],
        ),
        (
            "learned_reward",
            JUDGE | {"include_prompt_for_eval": False},
            [{"model": "owner/judge", "label": 0, "template": "{completion}"}],
        ),
        (
            "my.rewards:Mine",
            {"size": 2},
            [
                {
                    "function": "onetrunk.compat.rl4lms:Reward",
                    "args": {"wraps": "my.rewards:Mine", "args": {"size": 2}} | PREFIXED,
                    "name": "Mine",
                }
            ],
        ),
        (
            "chrf",
            {"shaping_fn": "my.rewards:Mine"},
            [
                {"metric": "chrf"},
                {
                    "function": "onetrunk.compat.rl4lms:Reward",
                    "args": {"wraps": "my.rewards:Mine"} | PREFIXED,
                    "name": "Mine",
                },
            ],
        ),
    ],
)
def test_rewards(name, args, expected):
    assert entries(checked(reward_fn={"id": name, "args": args})[0].rewards) == expected


def test_metrics_are_translated_once_each_or_warned_of():
    ids = ["rouge", "bleu", "spice", "bleu", "sacre_bleu", "diversity", "causal_perplexity"]
    config, notes = checked(train_evaluation__metrics=[{"id": name} for name in ids])
    assert [entry.name or entry.metric for entry in config.evaluation.metrics] == [
        *("rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "sacre_bleu"),
        *("distinct1", "distinct2", "distinct3", "perplexity"),
    ]
    assert "train_evaluation.metrics.2.id: the metric spice is not supported" in notes


ENTAILMENT = {"metric": "summac", "contradiction": False}
BLEURT = {"metric": "bleurt", "model": "Elron/bleurt-large-512"}


@pytest.mark.parametrize(
    ("name", "args", "expected", "note"),
    [
        ("cider", {}, {"metric": "cider"}, "a tenth of RL4LMs'"),
        ("parent_totto", {}, PARENT, "no figures for subsets"),
        ("bleu_totto", {}, {"metric": "bleu", "name": "bleu_totto", "lowercase": True}, "Moses"),
        ("bleurt", {"config_name": "bleurt-large-512"}, BLEURT, "third party's conversion"),
        ("bleurt", {"config_name": "BLEURT-20"}, BLEURT, "cannot load BLEURT-20"),
        ("summaCZS", {}, {"metric": "summac"}, "granularity: summac always compares single"),
        ("summaCZS", {"use_con": False, "op2": "min"}, ENTAILMENT, "op2: left out"),
        (
            "summaCZS",
            {"model_name": "vitc"},
            {"metric": "summac", "model": "tals/albert-xlarge-vitaminc-mnli"},
            "twice it less 1",
        ),
        ("summaCConv", {"granularity": "sentence"}, ENTAILMENT, "became zero-shot"),
    ],
)
def test_a_metric_that_differs_says_how(name, args, expected, note):
    config, notes = checked(train_evaluation__metrics=[{"id": name, "args": args}])
    assert entries(config.evaluation.metrics) == [expected]
    assert note in notes


def test_spider_loses_its_spice():
    def spider(cider, spice):
        return {"id": "spider", "args": {"cider_coeff": cider, "spice_coeff": spice}}

    assert "spice_coeff: left out, as onetrunk has no SPICE" in checked(reward_fn=spider(1, 1))[1]
    assert "spice_coeff" not in checked(reward_fn=spider(1, 0))[1]
    with pytest.raises(UsageError, match="marked fill_in, for the reward SPICE"):
        checked(reward_fn=spider(0, 1))


def test_the_rewards_of_single_tasks():
    texts = ["1 and 2.5 3 3 4", "7", "none", ""]
    assert rewards.increasing_numbers(texts, min_tokens=4) == [3 / 6, 1 / 2, 0, 0]
    assert rewards.increasing_numbers(["1 2 3"]) == [3 / 10]
    assert rewards.sentences_with_dates(["on 2020-01-31.", "in 2020"]) == [1, 0]
    texts = ["A Dog run.", "A sentence.", "It generates.", "A dog can run."]
    assert rewards.common_gen_repeat_penalty(["dog run"] * 4, texts) == [-1, -1, -1, 0]


def test_a_classifier_among_the_metrics_never_changes_the_reward():
    judge = {"id": "learned_reward", "args": JUDGE}
    ours = {"model": "owner/judge", "label": 0}
    assert entries(checked(reward_fn=judge, train_evaluation__metrics=[judge])[0].rewards) == [ours]
    assert entries(checked(train_evaluation__metrics=[judge])[0].rewards)[1] == ours | {"weight": 0}
    assert entries(checked("supervised", train_evaluation__metrics=[judge])[0].rewards) == [ours]


def test_a_sweep_gives_its_first_value():
    config, notes = checked(alg__kl_div__coeff={"expand": True, "values": [0.3, 0.4]})
    assert config.method.kl.coef == 0.3
    assert "alg.kl_div.coeff: only the first" in notes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"alg__id": "oldt"}, "alg.id: 'oldt' is not supported"),
        ({"alg__policy__id": "mine"}, "alg.policy.id: 'mine' is not supported"),
        ({"alg__id": "nlpo"}, "alg.policy.args.top_mask: this key is required"),
        ({"reward_fn": None}, "reward_fn: this key is required"),
        ({"env__n_envs": True}, "env.n_envs: should be a number"),
        ({"train_evaluation__metrics": ["bleu"]}, "metrics.0: should be a section"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(UsageError, match=cause):
        convert_rl4lms(task(**changes))
