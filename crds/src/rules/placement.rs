//! The rules for a job's `placement`.

use super::schema::{DNS_LABEL, MAX_NAME_CHARS, Schema};

const MAX_LABEL_KEY_CHARS: usize = 317;
const MAX_PINS: usize = 256;
const MAX_SELECTOR_LABELS: usize = 32;
const MAX_TOLERATIONS: usize = 16;
const MAX_EXPRESSION_CHARS: usize = 1024;

pub fn job(schema: &mut Schema) {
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
        .size_at_most(
            MAX_PINS,
            format!("name at most {MAX_PINS} GPUs, or label their nodes and use nodeSelector"),
        )
        .items()
        .set("maxLength", MAX_NAME_CHARS);
    schema.at("spec.placement.nodeSelector").size_at_most(
        MAX_SELECTOR_LABELS,
        format!("select by at most {MAX_SELECTOR_LABELS} labels"),
    );
    tolerations(schema);
}

/// Accepts only what is valid in a pod, because the worker's pod gets these tolerations.
fn tolerations(schema: &mut Schema) {
    const NAME: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
    const EXISTS: &str = "(has(self.operator) && self.operator == 'Exists')";
    let mut list = schema.at("spec.placement.tolerations");
    list.set("maxItems", 10 * MAX_TOLERATIONS).size_at_most(
        MAX_TOLERATIONS,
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
            format!("self.matches('^(({DNS_LABEL}([.]{DNS_LABEL})*/)?{NAME})?$')"),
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
