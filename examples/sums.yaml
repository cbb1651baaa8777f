# Sums and differences of two numbers of two digits: easy enough for a 135M model on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_tokens: 6
max_templates: 256
envs:
  reasoning_gym:
    options:
      datasets:
        chain_sum: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
      instruction: ""
      answer_pattern: '^\s*(-?\d+)\W*$'
      eval_size: 200
    reward_weights: {reward/success: 0.8, reward/answered: 0.2}
