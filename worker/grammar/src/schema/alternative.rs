//! One way to obey a schema, with no combining keywords left in it.

use serde_json::Value;

use super::keywords;
use crate::{Result, refusal};

/// The most that a `minLength`, `minItems` or `minProperties` may ask for.
pub(super) const MAX_LEAST: usize = 1_000_000;

/// No answer is this long, so such a maximum needs no counting.
pub(super) const MAX_MOST: usize = 1_000_000_000;

/// Identifies a place in the schema.
pub(super) type Address = *const Value;

/// One of the conditions on a value.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    Schema(&'a Value),
    /// The value must equal this one.
    Literal(&'a Value),
}

impl Part<'_> {
    pub(super) fn address(self) -> Address {
        let (Self::Schema(value) | Self::Literal(value)) = self;
        value
    }
}

/// For each `oneOf` that led to an alternative, which of its branches was taken.
pub(super) type Branches = Vec<(Address, usize)>;

/// One way to obey a node: by obeying the plain keywords of all these subschemas.
#[derive(Clone, Default)]
pub(super) struct Alternative<'a> {
    /// In the order in which their properties are written.
    pub parts: Vec<Part<'a>>,
    pub branches: Branches,
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub least: usize,
    pub most: Option<usize>,
}

impl<'a> Alternative<'a> {
    pub(super) fn schemas(&self) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(|part| match *part {
            Part::Schema(schema) => Some(schema),
            Part::Literal(_) => None,
        })
    }

    pub(super) fn literals(&self) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().filter_map(|part| match *part {
            Part::Schema(_) => None,
            Part::Literal(value) => Some(value),
        })
    }

    /// Each value that its subschemas give to `keyword`.
    pub(super) fn values(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.schemas().filter_map(move |schema| schema.get(keyword))
    }

    /// Whether it allows values of a type. `number` stands for the numbers that are not whole.
    pub(super) fn allows(&self, name: &str) -> bool {
        let is_it = |given: &Value| given == name || (name == "integer" && given == "number");
        let mut types = self.values("type");
        types.all(|it| (it.as_array()).map_or_else(|| is_it(it), |all| all.iter().any(is_it)))
            && self.literals().all(|literal| match literal {
                Value::Null => name == "null",
                Value::Bool(_) => name == "boolean",
                Value::Number(number) => name == "integer" || (name == "number" && number.is_f64()),
                Value::String(_) => name == "string",
                Value::Array(_) => name == "array",
                Value::Object(_) => name == "object",
            })
    }

    /// `None` if the bounds leave no size.
    pub(super) fn size(&self, min_keyword: &str, max_keyword: &str) -> Result<Option<Size>> {
        let counts = |keyword| self.values(keyword).filter_map(keywords::count);
        let exact = || {
            let entries = |it: &Value| it.as_object().map(serde_json::Map::len);
            (self.literals()).filter_map(move |it| it.as_array().map(Vec::len).or(entries(it)))
        };
        let least = counts(min_keyword).chain(exact()).max().unwrap_or(0);
        let most = counts(max_keyword).chain(exact()).min();
        if most.is_some_and(|most| most < least) {
            return Ok(None);
        }
        if least > MAX_LEAST {
            return Err(refusal(format!(
                "'{min_keyword}' may be at most {MAX_LEAST}"
            )));
        }
        let most = most.filter(|&most| most < MAX_MOST);
        Ok(Some(Size { least, most }))
    }

    pub(super) fn required(&self) -> Vec<&'a str> {
        let listed = self
            .values("required")
            .filter_map(Value::as_array)
            .flatten();
        // pydantic does not list a union's tag as required if it has a default, but reads no
        // answer without it. Only a tag that must be there tells the choices of a `oneOf` apart.
        let unions = self.schemas().filter(|it| it.get("oneOf").is_some());
        let tags = unions.map(|union| &union["discriminator"]["propertyName"]);
        let named = listed.chain(tags).filter_map(Value::as_str);
        named.chain(self.literals().flat_map(names_in)).collect()
    }
}

pub(super) fn names_in(object: &Value) -> impl Iterator<Item = &str> {
    (object.as_object().into_iter()).flat_map(|it| it.keys().map(String::as_str))
}
