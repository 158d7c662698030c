//! The fields of a settings file, read one at a time so that an error can name its field.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use warmset_inference::excerpt;
use warmset_inference::files::parse_json;

use crate::LoadError;

#[derive(Debug, Clone)]
pub(super) struct Fields {
    file: &'static str,
    values: Map<String, Value>,
}

impl Fields {
    pub(super) fn parse(file: &'static str, json: &[u8]) -> Result<Self, LoadError> {
        parse_json(file, json).map(|values| Self { file, values })
    }

    /// Fills in the fields that are left out. One that is null stays so.
    pub(super) fn with_defaults(mut self, defaults: &Value) -> Self {
        for (name, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(name).or_insert_with(|| value.clone());
        }
        self
    }

    /// The fields of the object that one field holds.
    pub(super) fn nested(&self, name: &str) -> Result<Option<Self>, LoadError> {
        let file = self.file;
        Ok(self.get(name)?.map(|values| Self { file, values }))
    }

    pub(super) fn empty(&self) -> Self {
        Self {
            file: self.file,
            values: Map::new(),
        }
    }

    /// `None` for a field that is left out or null.
    pub(super) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, LoadError> {
        let value = self.values.get(name).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value)
            .map_err(|error| self.corrupt(format!("in {name}, {error}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, LoadError> {
        self.get(name)?.ok_or_else(|| self.lacks(name))
    }

    pub(super) fn is_on(&self, name: &str) -> Result<bool, LoadError> {
        Ok(self.get(name)? == Some(true))
    }

    pub(super) fn size(&self, name: &str, limit: usize) -> Result<usize, LoadError> {
        within(self.file, name, self.require(name)?, limit)
    }

    pub(super) fn size_or(
        &self,
        name: &str,
        usual: usize,
        limit: usize,
    ) -> Result<usize, LoadError> {
        within(self.file, name, self.get(name)?.unwrap_or(usual), limit)
    }

    pub(super) fn positive(&self, name: &str) -> Result<Option<f32>, LoadError> {
        match self.get::<f32>(name)? {
            Some(value) if !(value.is_normal() && value > 0.0) => {
                Err(self.corrupt(format!("{name} is {value}, but must be above zero")))
            }
            value => Ok(value),
        }
    }

    pub(super) fn require_positive(&self, name: &str) -> Result<f32, LoadError> {
        self.positive(name)?.ok_or_else(|| self.lacks(name))
    }

    /// Refuses a model that gives any of these fields a value other than `false`.
    pub(super) fn refuse_any(&self, names: &[&str]) -> Result<(), LoadError> {
        let is_set = |name: &&&str| {
            let value = self.values.get(**name);
            !matches!(value, None | Some(Value::Null | Value::Bool(false)))
        };
        (names.iter().find(is_set)).map_or(Ok(()), |name| Err(self.unsupported(name)))
    }

    /// Refuses a model that gives this field a value other than null or the `supported` one.
    pub(super) fn refuse_other_than(&self, name: &str, supported: &Value) -> Result<(), LoadError> {
        match self.values.get(name) {
            Some(value) if !value.is_null() && value != supported => {
                let setting = format!("{} = {}", excerpt(name), excerpt(&value.to_string()));
                Err(self.unsupported(&setting))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub(super) fn unsupported(&self, feature: &str) -> LoadError {
        LoadError::Unsupported(format!(
            "{} asks for {feature}, which is not supported; choose a model without it",
            self.file
        ))
    }

    pub(super) fn corrupt(&self, problem: impl std::fmt::Display) -> LoadError {
        LoadError::corrupt(self.file, problem)
    }

    fn lacks(&self, name: &str) -> LoadError {
        self.corrupt(format!("it has no {name}"))
    }
}

pub(crate) fn within(
    file: &str,
    field: &str,
    value: usize,
    limit: usize,
) -> Result<usize, LoadError> {
    if (1..=limit).contains(&value) {
        return Ok(value);
    }
    Err(LoadError::Unsupported(format!(
        "{file} sets {field} to {value}, but it must be from 1 to {limit}"
    )))
}
