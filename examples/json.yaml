# Makes each answer a JSON object that matches a schema.
apiVersion: warmset.dev/v1alpha1
kind: InferenceJob
metadata:
  name: json
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  input:
    prompts: ["The soup was cold and we waited an hour for it."]
  parameters:
    # The model does not see the schema, so the prompt must say what you want.
    system: Give the review's topic and sentiment, as JSON.
    temperature: 0.2
    responseFormat:
      type: json_schema
      json_schema:
        name: review
        schema:
          type: object
          properties:
            topic: {type: string, maxLength: 24}
            sentiment: {enum: [positive, neutral, negative]}
          # The answer lists its properties in this order.
          required: [topic, sentiment]
          additionalProperties: false
