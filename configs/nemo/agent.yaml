# A running forkgym service as a NeMo Gym agent. With no entrypoint, NeMo Gym starts nothing for it.
forkgym:
  responses_api_agents:
    forkgym:
      host: 127.0.0.1
      port: 8000

# NeMo Gym 0.7 collects from an environment server. Leave this entry out for 0.5.
forkgym_environment:
  environment_servers:
    forkgym:
      host: 127.0.0.1
      port: 8000
      agent_server: {type: responses_api_agents, name: forkgym}
