// Asks the service's model for the next action in Play, with the settings that a run would use.

import { get, post } from "./api.js";

/** Return the action that the model takes after `messages`. */
export async function modelReply(service, messages, tools) {
  const [{ id: model }] = (await get("v1/models")).data;
  const settings = Object.entries({ ...service.sampling, tools }).filter(
    ([, value]) => typeof value === "number" || Object.keys(value ?? {}).length,
  );
  const { choices } = await post("v1/chat/completions", {
    model,
    messages: service.is_hosted ? asTheyCame(messages) : messages,
    ...Object.fromEntries(settings),
  });
  const { content, refusal, tool_calls, reasoning_content, reasoning } = choices[0].message;
  const action = {
    role: "assistant",
    content: content ?? refusal ?? "",
    tool_calls: tool_calls?.length ? tool_calls : undefined,
    reasoning_content: reasoning_content ?? reasoning ?? undefined,
  };
  answers.set(action, choices[0].message);
  return action;
}

/** This holds the provider's own message for each action that the model took. */
const answers = new WeakMap();
const NOT_SENT = ["content", "tool_calls", "refusal", "annotations", "audio", "function_call"];

/** A hosted model gets its messages back as in a run. See engines/provider_fields.py. */
function asTheyCame(messages) {
  let hasCalled = false;
  return messages.map((message) => {
    const { reasoning_content: _, ...plain } = message;
    hasCalled ||= Boolean(message.tool_calls);
    const leftOut = hasCalled ? NOT_SENT : [...NOT_SENT, "reasoning_content", "reasoning"];
    const own = Object.entries(answers.get(message) ?? {}).filter(
      ([name, value]) => value !== null && !leftOut.includes(name),
    );
    if (message.tool_calls) plain.content ||= null;
    return { ...Object.fromEntries(own), ...plain };
  });
}
