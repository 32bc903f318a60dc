"""Supervised fine-tuning of a policy."""

from dataclasses import replace

from transformers import set_seed

from onetrunk.config.schema import Config
from onetrunk.data.demonstrations import DemonstrationEncoder
from onetrunk.data.examples import tokenised
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.panel import Panel
from onetrunk.evaluation.policies import PolicyEvaluator
from onetrunk.evaluation.result import Evaluation
from onetrunk.methods.sft import SFT
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.trunk import Needs
from onetrunk.rewards.scorer import Scorer
from onetrunk.runtime.memory import make_plan
from onetrunk.trainees.policy import Policy
from onetrunk.training.offline import OfflineTraining


class SupervisedTraining(OfflineTraining):
    trainee: Policy

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        data, device = config.data, self.device
        rows, held_out = self._read("demonstrations")
        source = GeneratorSource(config.model)
        self._record_format(rows, source)
        self._learn_from(tokenised(rows, DemonstrationEncoder(data, source), data.cache), SFT())
        plan = replace(make_plan(config.memory, device), cache_frozen=False)  # none is read twice

        if held_out is not None:
            scorer = None
            if config.rewards:
                scorer = Scorer(config.rewards, [held_out], device, plan.micro_batch_tokens)
            panel = Panel(config.evaluation.metrics, scorer, held_out, device)
            generation = config.evaluation_generation
            self._evaluator = PolicyEvaluator(
                held_out,
                panel,
                source,
                data,
                generation,
                config.run.seed,
                loss=True,
                samples=config.is_set("evaluation.generation"),
            )
            self.best = Best(config.evaluation, [*panel.figures, "loss"])

        set_seed(config.run.seed)
        self.trainee = Policy(source, Needs(), config.optimizer, plan, device)

    def evaluate(self) -> Evaluation:
        return self._evaluator(self.trainee)

    def _keys_for_evaluation(self) -> list[str]:
        return [*super()._keys_for_evaluation(), "rewards"]
