# The public names, for test_public_names.py. Only onetrunk.extend may lose a released name.

modules:
  onetrunk: Callback Config Evaluation Rollouts Run Running Scores Trainer TrainingError UsageError
    train(config,resume,overwrite)
  onetrunk.extend: A2C A2CConfig DPO DPOConfig Experience GRPO GRPOConfig ILQL ILQLConfig NLPOConfig
    OfflineMethod OnlineConfig OnlineMethod Outputs PPO PPOConfig PairwiseMethod RFT RFTConfig RLOO
    RLOOConfig Reads ReinforcePlusPlus ReinforcePlusPlusConfig RewardModelling RewardModellingConfig
    SFT SFTConfig Targets Terms Distill DistillConfig KTO KTOConfig TRPO TRPOConfig
  onetrunk.recipes.password: Game
  onetrunk.recipes.rooms: demonstrations(guests) find_room(guest) questions(split)
  onetrunk.recipes.walks: jumps(prompts,completion_ids) optimality(prompts,completion_ids)
  onetrunk.compat.trlx: ILQLConfig ModelConfig OptimizerConfig PPOConfig RFTConfig SFTConfig
    SchedulerConfig TRLConfig TokenizerConfig TrainConfig default_ilql_config() default_ppo_config()
    default_sft_config()
    train(model_path,reward_fn,dataset,samples,rewards,prompts,eval_prompts,metric_fn,config,stop_sequences)
  onetrunk.compat.rl4lms: BaseMetric BatchedRewardFunction Metric Observation Reward RewardFunction
    Sample TextGenPool pool(wraps,split,args)
  onetrunk.compat.pools: cnn_daily_mail(row,words) commongen(row,separator)
    daily_dialog(row,context) dummy_pool(prompt,count) imdb(row,words) imdb_seq2seq(row,share,words)
    narrative_qa(row) totto(row,whole)
  onetrunk.compat.rewards: common_gen_repeat_penalty(prompts,completions)
    increasing_numbers(completions,min_tokens) sentences_with_dates(completions)

classes:
  Trainer: __init__(config,resume,overwrite) checkpoint() close() evaluate() fast_paths
    generate(prompts) model save(folder) score(rollouts) step steps tokenizer
    update(rollouts,scores)
  Callback: on_end(run) on_evaluation(run,evaluation) on_save(run,folder) on_start(run)
    on_step(run,metrics)
  Reward: __init__(wraps,args,template)
  Metric: __init__(wraps,args,template)

keys:
  data: encoding eval.encoding eval.label eval.weight max_rows train.encoding train.label
    train.weight chat chat_template chat_template_kwargs date format_version system
    cache columns eval eval.args eval.config eval.function eval.name eval.revision eval.split
    held_out max_completion_tokens max_prompt_tokens prepare prepare.args prepare.function strip
    template train train.args train.config train.function train.name train.revision train.split
    truncate
  rewards: args column device function label layer metric model n name precision quantization
    rescale retries stem subtract_reference template timeout token_env tokenize trust_remote_code
    url weight word_order concurrency judge max_tokens prompt request scale
    contradiction lowercase source
  generation: beams guidance length_penalty max_new_tokens min_new_tokens stop stop_ids temperature
    top_k top_p
  evaluation: before_training best best_is generation generation.beams generation.guidance
    generation.length_penalty generation.max_new_tokens generation.min_new_tokens generation.stop
    generation.stop_ids generation.temperature generation.top_k generation.top_p max_rows metrics
    pass_by pass_score samples
    metrics.args metrics.column metrics.function metrics.layer metrics.metric metrics.model
    metrics.n metrics.name metrics.rescale metrics.stem metrics.tokenize metrics.word_order
    metrics.concurrency metrics.judge metrics.max_tokens metrics.prompt metrics.request
    metrics.retries metrics.scale metrics.timeout metrics.token_env
    metrics.contradiction metrics.lowercase metrics.source
  sampler: correction devices dir engine flags merge python staleness timeout url
  environment: args factory max_broken max_result_tokens max_tokens max_turns timeout tools
  speed: compile cuda_graphs
  memory: cache_frozen checkpointing head_tokens host_limit keep_gathered limit micro_batch_tokens
    offload sampling_copy sampling_tokens share_prompts
  model: load_kwargs lora lora.alpha lora.modules lora.rank lora.targets name precision quantization
    random_init revision tokenizer top_layers
  optimizer: betas eps lr max_grad_norm name schedule value_head_lr_scale warmup_steps weight_decay
  distributed: deepspeed_config engine processes timeout zero_stage
  run: dir epochs eval_every keep_checkpoints max_non_finite_steps save_every seed steps
  trackers: dir entity experiment group mode name project run_name tags uri
  callbacks: args callback

methods:
  sft: batch_size name
  reward: batch_size name zero_point zero_point_pairs
  ppo: batch_size critic critic_from entropy_coef gae_lambda gamma kl kl.coef kl.target name
    ratio_clip ratio_clip_high rollouts samples_per_prompt score_clip score_scaling
    unfinished_penalty update_epochs update_kl_target mask_unfinished value_clip value_coef whiten_advantages
  nlpo: batch_size critic critic_from entropy_coef gae_lambda gamma kl kl.coef kl.target mask
    mask.in_evaluation mask.min_tokens mask.refresh_every mask.top_k mask.top_p name ratio_clip
    ratio_clip_high rollouts samples_per_prompt score_clip score_scaling unfinished_penalty
    update_epochs update_kl_target mask_unfinished value_clip value_coef whiten_advantages
  a2c: batch_size critic critic_from entropy_coef gae_lambda gamma kl kl.coef kl.target name
    rollouts samples_per_prompt score_clip score_scaling unfinished_penalty update_epochs
    update_kl_target mask_unfinished value_coef whiten_advantages
  grpo: batch_size entropy_coef kl kl.coef kl.target loss loss_divisor name ratio_cap
    ratio_clip ratio_clip_high
    resample_rounds rollouts samples_per_prompt scale_advantages score_clip score_scaling
    unfinished_penalty update_epochs update_kl_target mask_unfinished
  rloo: batch_size entropy_coef kl kl.coef kl.target name ratio_clip ratio_clip_high rollouts
    samples_per_prompt score_clip score_scaling unfinished_penalty update_epochs update_kl_target mask_unfinished
  reinforce_pp: batch_size entropy_coef gamma group_baseline kl kl.coef kl.target name ratio_clip
    ratio_clip_high rollouts samples_per_prompt score_clip score_scaling unfinished_penalty
    update_epochs update_kl_target mask_unfinished
  rft: batch_size first_quantile last_quantile name rollouts samples_per_prompt unfinished_penalty
    update_epochs
  dpo: batch_size kl kl.coef loss name target_margin
  kto: bad_weight batch_size good_weight kl kl.coef name
  trpo: batch_size cg_damping cg_steps critic critic_from entropy_coef gae_lambda gamma kl kl.coef
    kl.target line_search_shrink line_search_steps mask_unfinished max_kl name rollouts
    samples_per_prompt score_clip score_scaling unfinished_penalty update_epochs update_kl_target
    value_coef whiten_advantages
  distill: batch_size loss name rollouts samples_per_prompt teacher teacher.device teacher.model
    teacher.precision teacher.quantization teacher.trust_remote_code unfinished_penalty update_epochs
  ilql: awac_beta awac_coef batch_size cql_coef expectile gamma name target_rate target_sync_every

commands:
  recipes: ""
  convert: ""
  plan: --device --json --processes
  train: --overwrite --resume
  sweep: --dir --resume --retry-failed
  report: --output
  eval: --checkpoint --config --data --json --label --metrics --reference --samples --split
  generate: --chat --checkpoint --no-chat
  export: --checkpoint --merge --public --push
  trust: ""
  serve-reward: --batch-tokens --device --host --label --max-request-size --memory-limit --port
    --precision --quantization --subtract-reference --template --token --trust-remote-code
  doctor: --json --quick --vllm

others:
  routes: GET/health POST/score
  variables: ONETRUNK_ALLOW_UNSUPPORTED ONETRUNK_CACHE ONETRUNK_JUDGE_TOKEN ONETRUNK_REWARD_TOKEN
    ONETRUNK_VLLM_TOKEN
  recipes: cnndm-rouge gsm8k-grpo password randomwalks randomwalks-ilql rooms-grpo rooms-sft
    sentiment tldr-ppo tldr-reward tldr-sft translate-chrf
  metrics: bertscore bleu bleurt chrf cider distinct1 distinct2 distinct3 distinct4 exact_match
    length math meteor numeric_match parent perplexity repetition rouge1 rouge2 rougeL rougeLsum
    summac ter
