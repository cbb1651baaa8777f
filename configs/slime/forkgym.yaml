# For --custom-config-path. Sampling and lengths are slime's own flags.
forkgym:
  url: http://127.0.0.1:8000
  max_turns: 50
  max_tokens: 4096
  max_observation_tokens: 4096
