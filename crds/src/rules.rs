//! What the API server refuses, and in which words.
//!
//! Where a user can break a bound, a CEL rule enforces it, because only a rule can name the mend.
//! The plain bounds beside those rules are looser: the API server needs them to estimate a rule's
//! cost.

use warmset_core::limits::{
    MAX_INPUT_CHARS, MAX_MESSAGE_BYTES, MAX_PROMPTS, MAX_RESIDENT_MODELS, MAX_URI_BYTES,
};

use crate::Attempt;
use crate::schema::Schema;

const MAX_NAME_CHARS: usize = 253;
const MAX_SYSTEM_CHARS: usize = 64 * 1024;
const MAX_STOP_CHARS: usize = 256;
const MAX_STOPS: usize = 4;

pub fn job(schema: &mut Schema) {
    let unchanged = |field| format!("{field} cannot change: delete the job, or use a new name");
    (schema.at("spec.model")).rule("self == oldSelf", unchanged("model"));
    (schema.at("spec.input")).rule("self == oldSelf", unchanged("input"));
    schema.at("spec").rule(
        "has(self.parameters) ? has(oldSelf.parameters) && self.parameters == oldSelf.parameters \
         : !has(oldSelf.parameters)",
        unchanged("parameters"),
    );
    model_uri(schema);
    prompts(schema);
    parameters(schema);

    (schema.at("status.conditions"))
        .set("maxItems", 8)
        .set("x-kubernetes-list-type", "map")
        .set("x-kubernetes-list-map-keys", vec!["type"]);
    (schema.at("status.attempts")).set("maxItems", Attempt::MAX_LISTED);
    schema.at("status.results").set("maxItems", MAX_PROMPTS);
}

/// Accepts what `ModelUri` parses.
fn model_uri(schema: &mut Schema) {
    const NAME: &str = "[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}";
    const SEGMENT: &str = "[A-Za-z0-9_][A-Za-z0-9_.-]*";
    (schema.at("spec.model.uri"))
        .set("maxLength", MAX_URI_BYTES)
        .rule(
            format!("self.matches('^hf://{NAME}/{NAME}(@[^@]*)?$') && !self.contains('..')"),
            "write the model as hf://org/name or hf://org/name@revision, \
             such as hf://HuggingFaceTB/SmolLM2-135M-Instruct",
        )
        .rule(
            format!(
                "!self.contains('@') || \
                 (self.matches('@{SEGMENT}(/{SEGMENT})*$') && self.matches('@.{{1,128}}$'))"
            ),
            "after @ write a branch, tag or commit of at most 128 characters, \
             or leave @ out for the main branch",
        );
}

fn prompts(schema: &mut Schema) {
    schema.at("spec.input").rule(
        "has(self.prompts) && size(self.prompts) > 0",
        "list at least one prompt in input.prompts",
    );
    let when_countable = |rule| format!("size(self) > {MAX_PROMPTS} || {rule}");
    (schema.at("spec.input.prompts"))
        .set("maxItems", 100 * MAX_PROMPTS)
        .rule(
            format!("size(self) <= {MAX_PROMPTS}"),
            format!("a job takes at most {MAX_PROMPTS} prompts: split them over several jobs"),
        )
        .rule(
            when_countable("self.all(p, size(p) > 0)".to_owned()),
            "a prompt is empty: remove it, or give it text",
        )
        .rule(
            when_countable(format!("self.map(p, size(p)).sum() <= {MAX_INPUT_CHARS}")),
            format!(
                "the prompts hold more than {MAX_INPUT_CHARS} characters together: \
                 split them over several jobs"
            ),
        );
}

fn parameters(schema: &mut Schema) {
    schema.at("spec.parameters.system").rule(
        format!("size(self) <= {MAX_SYSTEM_CHARS}"),
        format!("shorten the system message to at most {MAX_SYSTEM_CHARS} characters"),
    );
    schema.at("spec.parameters.maxTokens").rule(
        format!("self >= 1 && self <= {}", i32::MAX),
        "set maxTokens between 1 and the model's context length, or leave it out for 256",
    );
    schema.at("spec.parameters.temperature").rule(
        "self >= 0.0 && self <= 2.0",
        "set temperature between 0 and 2",
    );
    (schema.at("spec.parameters.topP")).rule(
        "self > 0.0 && self <= 1.0",
        "set topP above 0 and at most 1",
    );
    (schema.at("spec.parameters.stop"))
        .set("maxItems", 100 * MAX_STOPS)
        .rule(
            format!(
                "size(self) <= {MAX_STOPS} && \
                 self.all(s, size(s) > 0 && size(s) <= {MAX_STOP_CHARS})"
            ),
            format!("list at most {MAX_STOPS} stop strings of 1 to {MAX_STOP_CHARS} characters"),
        );
}

pub fn task(schema: &mut Schema) {
    schema.at("spec").rule(
        "self == oldSelf",
        "a task cannot change: delete it, and its job is placed again",
    );
    (schema.at("spec.gpus"))
        .set("minItems", 1)
        .set("maxItems", 1);
    schema.at("spec.work.prompts").set("maxItems", MAX_PROMPTS);
    schema.at("status.results").set("maxItems", MAX_PROMPTS);
    (schema.at("status.failure.message")).set("maxLength", MAX_MESSAGE_BYTES);
}

pub fn gpu(schema: &mut Schema) {
    let fixed = "the device plugin sets node and slot, and they cannot change";
    (schema.at("spec.node"))
        .set("maxLength", MAX_NAME_CHARS)
        .rule("self == oldSelf", fixed);
    (schema.at("spec.slot"))
        .set("maximum", u16::MAX)
        .rule("self == oldSelf", fixed);
    (schema.at("status.residentModels")).set("maxItems", MAX_RESIDENT_MODELS);
}
