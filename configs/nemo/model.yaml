# NeMo Gym's model server for training, on a fixed port so that forkgym can be pointed at it.
policy_model:
  responses_api_models:
    vllm_model:
      entrypoint: app.py
      port: 18110
      base_url: ${policy_base_url}
      api_key: ${policy_api_key}
      model: ${policy_model_name}
      return_token_id_information: true
      uses_reasoning_parser: true
