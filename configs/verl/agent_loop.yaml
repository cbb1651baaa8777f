# For actor_rollout_ref.rollout.agent.agent_loop_config_path. Sampling and lengths are verl's own.
- name: forkgym
  _target_: forkgym.trainers.verl.AgentLoop
  url: ${oc.env:FORKGYM_URL,http://127.0.0.1:8000}
  settings:
    max_turns: 50
    max_tokens: 4096
    max_observation_tokens: 4096
