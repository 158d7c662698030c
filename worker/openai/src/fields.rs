//! Takes typed values out of a JSON object, so that what is left over can be refused.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::rejection::{Rejection, Result};

pub struct Fields {
    /// What comes before a field's name in a message, such as `messages[0].`.
    prefix: String,
    values: Map<String, Value>,
}

impl Fields {
    /// A null is the same as no field.
    pub fn new(prefix: String, mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| !value.is_null());
        Self { prefix, values }
    }

    /// The fields of `value`, which is found at `path`.
    pub fn of(path: String, value: Value) -> Result<Self> {
        match value {
            Value::Object(values) => Ok(Self::new(path + ".", values)),
            _ => Err(Rejection::param("invalid_value", path, "must be an object")),
        }
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, expected: &str) -> Rejection {
        Rejection::param(
            "invalid_value",
            self.path(name),
            &format!("must be {expected}"),
        )
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.values.shift_remove(name)
    }

    pub fn require(&mut self, name: &str) -> Result<Value> {
        let missing = |path| Rejection::param("missing_required_parameter", path, "is required");
        self.take(name).ok_or_else(|| missing(self.path(name)))
    }

    pub fn take_as<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let converted = self.take(name).map(convert);
        converted
            .map(|value| value.ok_or_else(|| self.invalid(name, expected)))
            .transpose()
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take_as(name, "true or false", |value| value.as_bool())? == Some(true))
    }

    pub fn number(&mut self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.take_as(name, &expected, |value| {
            serde_json::from_value(value)
                .ok()
                .filter(|number| range.contains(number))
        })
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.take_as(name, &expected, |value| {
            usize::try_from(integer(&value)?)
                .ok()
                .filter(|count| range.contains(count))
        })
    }

    /// The fields that nobody took.
    pub fn rest(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.values
            .iter()
            .map(|(name, value)| (name.as_str(), value))
    }
}

/// Also reads `32.0`, which is how a data frame writes whole numbers in a column with gaps.
pub fn integer(value: &Value) -> Option<i128> {
    let text = value.as_number()?.to_string();
    text.strip_suffix(".0").unwrap_or(&text).parse().ok()
}
