//! A handle for adding limits and CEL rules to a field's schema.

use serde_json::{Value, json};

pub const MAX_NAME_CHARS: usize = 253;
pub const MAX_INT32: u32 = i32::MAX.unsigned_abs();
pub const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";

/// The schema of one field.
pub struct Schema<'a>(pub &'a mut Value);

impl Schema<'_> {
    /// The field at a dotted path. It panics if there is none, which is a bug in this crate.
    pub fn at(&mut self, path: &str) -> Schema<'_> {
        let pointer = format!("/properties/{}", path.replace('.', "/properties/"));
        let field = self.0.pointer_mut(&pointer);
        Schema(field.unwrap_or_else(|| panic!("the schema has no field {path}")))
    }

    /// The schema of each item of this list.
    pub fn items(&mut self) -> Schema<'_> {
        Schema(&mut self.0["items"])
    }

    /// The schema of each value of this map.
    pub fn values(&mut self) -> Schema<'_> {
        Schema(&mut self.0["additionalProperties"])
    }

    pub fn unset(&mut self, keyword: &str) -> &mut Self {
        if let Some(keywords) = self.0.as_object_mut() {
            keywords.shift_remove(keyword);
        }
        self
    }

    pub fn set(&mut self, keyword: &str, value: impl Into<Value>) -> &mut Self {
        self.0[keyword] = value.into();
        self
    }

    pub fn rule(&mut self, rule: impl AsRef<str>, message: impl AsRef<str>) -> &mut Self {
        let rule = json!({"rule": rule.as_ref(), "message": message.as_ref()});
        match &mut self.0["x-kubernetes-validations"] {
            Value::Array(rules) => rules.push(rule),
            absent => *absent = json!([rule]),
        }
        self
    }

    /// Limits the length of a string or a list.
    pub fn size_at_most(&mut self, max: usize, message: impl AsRef<str>) -> &mut Self {
        self.rule(format!("size(self) <= {max}"), message)
    }

    /// Limits the whole number at `spec.{field}`. `rest` ends the message.
    pub fn between(&mut self, field: &str, min: u32, max: u32, rest: &str) {
        self.at(&format!("spec.{field}")).rule(
            format!("self >= {min} && self <= {max}"),
            format!("set {field} between {min} and {max}{rest}"),
        );
    }

    /// Requires the name of a Kubernetes object.
    pub fn object_name(&mut self, message: impl AsRef<str>) {
        let rule = format!("self.matches('^{DNS_LABEL}([.]{DNS_LABEL})*$')");
        self.set("maxLength", MAX_NAME_CHARS).rule(rule, message);
    }

    /// Requires a quantity of bytes above zero, such as `2Gi`.
    pub fn quantity(&mut self, message: impl AsRef<str>) {
        let rule =
            "self.matches('^[0-9]{1,9}([.][0-9]{1,3})?([KMGT]i|[kMGT])$') && self.matches('[1-9]')";
        self.set("maxLength", 64).rule(rule, message);
    }
}
