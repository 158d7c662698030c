//! What the API server refuses, and in which words.
//!
//! Where a user can break a bound, a CEL rule enforces it, because only a rule can name the fix.
//! The plain bounds beside those rules are looser: the API server needs them to estimate a rule's
//! cost.

mod batch;
mod model;
mod runtime;

use warmset_core::limits::{MAX_INPUT_CHARS, MAX_MESSAGE_BYTES, MAX_PROMPTS, MAX_RESIDENT_MODELS};

pub use self::runtime::runtime;
use crate::schema::Schema;
use crate::{Attempt, Isolation};

const MAX_NAME_CHARS: usize = 253;
const MAX_LABEL_KEY_CHARS: usize = 317;
const MAX_SYSTEM_CHARS: usize = 64 * 1024;
const MAX_STOP_CHARS: usize = 256;
const MAX_STOPS: usize = 4;
const MAX_PINS: usize = 256;
const MAX_SELECTOR_LABELS: usize = 32;
const MAX_TOLERATIONS: usize = 16;
const MAX_EXPRESSION_CHARS: usize = 1024;
const MAX_RETRY_LIMIT: u32 = 100;
const MAX_WEIGHT: u32 = 1_000_000;
const IS_BYTES: &str =
    "self.matches('^[0-9]{1,9}([.][0-9]{1,3})?([KMGT]i|[kMGT])$') && self.matches('[1-9]')";
const IS_OBJECT_NAME: &str =
    "self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$')";

pub fn job(schema: &mut Schema) {
    let unchanged = |field| {
        format!(
            "{field} cannot change: delete the job, or use a new name. Only suspend, cancel, \
             priority, parallelism, placement, activeDeadlineSeconds and ttlSecondsAfterFinished can"
        )
    };
    (schema.at("spec.model")).rule("self == oldSelf", unchanged("model"));
    (schema.at("spec.input")).rule("self == oldSelf", unchanged("input"));
    for field in [
        "workload",
        "runtime",
        "output",
        "parameters",
        "secretName",
        "serviceAccountName",
        "retryLimit",
        "maxFailedPercent",
    ] {
        schema.at("spec").rule(
            format!(
                "has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} \
                 : !has(oldSelf.{field})"
            ),
            unchanged(field),
        );
    }
    model::model(schema);
    runtime::job(schema);
    prompts(schema);
    batch::files(schema);
    batch::controls(schema);
    parameters(schema);
    response_format(schema);
    placement(schema);
    tolerations(schema);
    schema.at("spec.retryLimit").rule(
        format!("self >= 0 && self <= {MAX_RETRY_LIMIT}"),
        format!("set retryLimit between 0 and {MAX_RETRY_LIMIT}, or leave it out for 3"),
    );
    schema.at("spec.ttlSecondsAfterFinished").rule(
        format!("self >= 0 && self <= {}", i32::MAX),
        format!(
            "set ttlSecondsAfterFinished between 0 and {}, or leave it out to keep the job",
            i32::MAX
        ),
    );

    (schema.at("status.conditions"))
        .set("maxItems", 8)
        .set("x-kubernetes-list-type", "map")
        .set("x-kubernetes-list-map-keys", vec!["type"]);
    (schema.at("status.isolation.suspects")).set("maxItems", Isolation::MAX_SUSPECTS);
    (schema.at("status.attempts")).set("maxItems", Attempt::MAX_LISTED);
    schema.at("status.results").set("maxItems", MAX_PROMPTS);
}

fn prompts(schema: &mut Schema) {
    schema.at("spec.input").rule(
        "has(self.uri) || (has(self.prompts) && size(self.prompts) > 0)",
        "list at least one prompt in input.prompts, or name a file in input.uri",
    );
    let when_countable = |rule| format!("size(self) > {MAX_PROMPTS} || {rule}");
    (schema.at("spec.input.prompts"))
        .set("maxItems", 100 * MAX_PROMPTS)
        .rule(
            format!("size(self) <= {MAX_PROMPTS}"),
            format!("a job takes at most {MAX_PROMPTS} prompts: put them in a file, and name it in input.uri"),
        )
        .rule(
            when_countable("self.all(p, size(p) > 0)".to_owned()),
            "a prompt is empty: remove it, or give it text",
        )
        .rule(
            when_countable(format!("self.map(p, size(p)).sum() <= {MAX_INPUT_CHARS}")),
            format!(
                "the prompts hold more than {MAX_INPUT_CHARS} characters together: \
                 put them in a file, and name it in input.uri"
            ),
        );
}

fn parameters(schema: &mut Schema) {
    schema.at("spec").rule(
        "!has(self.parameters) || !has(self.workload) || self.workload != 'Embedding'",
        "parameters steer the generation of text, and the Embedding workload has none: remove them",
    );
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

fn response_format(schema: &mut Schema) {
    (schema.at("spec.parameters.responseFormat"))
        .rule(
            "self.type != 'json_schema' || has(self.json_schema)",
            "the type json_schema needs a schema: put it in responseFormat.json_schema.schema, \
             or set the type to json_object",
        )
        .rule(
            "self.type == 'json_schema' || !has(self.json_schema)",
            "only the type json_schema reads a schema: set responseFormat.type to json_schema, \
             or remove responseFormat.json_schema",
        );
    schema.at("spec.parameters").rule(
        "!has(self.responseFormat) || self.responseFormat.type == 'text' || \
         !has(self.stop) || size(self.stop) == 0",
        "a stop string could cut the JSON short: remove stop, since the answer ends with its JSON",
    );
}

fn placement(schema: &mut Schema) {
    const IS_CUSTOM: &str = "(has(self.policy) && self.policy == 'Custom')";
    (schema.at("spec.placement"))
        .rule(
            format!("!{IS_CUSTOM} || has(self.expression)"),
            "the Custom policy needs an expression: set placement.expression, \
             or choose another policy",
        )
        .rule(
            format!("{IS_CUSTOM} || !has(self.expression)"),
            "only the Custom policy reads an expression: set placement.policy to Custom, \
             or remove placement.expression",
        );
    schema.at("spec.placement.expression").rule(
        format!("size(self) > 0 && size(self) <= {MAX_EXPRESSION_CHARS}"),
        format!("write an expression of 1 to {MAX_EXPRESSION_CHARS} characters"),
    );
    (schema.at("spec.placement.gpus"))
        .set("maxItems", 40 * MAX_PINS)
        .rule(
            format!("size(self) <= {MAX_PINS}"),
            format!("name at most {MAX_PINS} GPUs, or label their nodes and use nodeSelector"),
        )
        .items()
        .set("maxLength", MAX_NAME_CHARS);
    schema.at("spec.placement.nodeSelector").rule(
        format!("size(self) <= {MAX_SELECTOR_LABELS}"),
        format!("select by at most {MAX_SELECTOR_LABELS} labels"),
    );
}

/// Accepts what a pod may hold, since the worker's pod is given them.
fn tolerations(schema: &mut Schema) {
    const NAME: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
    const LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
    const EXISTS: &str = "(has(self.operator) && self.operator == 'Exists')";
    let mut list = schema.at("spec.placement.tolerations");
    list.set("maxItems", 10 * MAX_TOLERATIONS).rule(
        format!("size(self) <= {MAX_TOLERATIONS}"),
        format!("list at most {MAX_TOLERATIONS} tolerations"),
    );
    let mut toleration = list.items();
    toleration
        .rule(
            format!("{EXISTS} || (has(self.key) && size(self.key) > 0)"),
            "give the toleration a key, or set its operator to Exists to accept every taint",
        )
        .rule(
            format!("!{EXISTS} || !has(self.value) || size(self.value) == 0"),
            "the operator Exists accepts any value: remove the value, or use Equal",
        );
    (toleration.at("key"))
        .set("maxLength", MAX_LABEL_KEY_CHARS)
        .rule(
            format!("self.matches('^(({LABEL}([.]{LABEL})*/)?{NAME})?$')"),
            "write the key as on the node's taint, such as example.com/dedicated",
        );
    (toleration.at("value"))
        .set("maxLength", MAX_LABEL_KEY_CHARS)
        .rule(
            format!("self.matches('^({NAME})?$')"),
            "write the value as on the node's taint: at most 63 letters, digits, '-', '_' and '.'",
        );
    (toleration.at("effect"))
        .set("maxLength", MAX_LABEL_KEY_CHARS)
        .rule(
            "self in ['', 'NoSchedule', 'PreferNoSchedule', 'NoExecute']",
            "set the effect to NoSchedule, PreferNoSchedule or NoExecute, or leave it out for all",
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
    schema.at("spec.weight").rule(
        format!("self >= 0 && self <= {MAX_WEIGHT}"),
        format!("set weight between 0 and {MAX_WEIGHT}, or leave it out for 1"),
    );
    (schema.at("status.residentModels")).set("maxItems", MAX_RESIDENT_MODELS);
}
