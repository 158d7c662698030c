//! Finds what a `$ref` points to within the schema.

use std::collections::HashMap;

use serde_json::Value;

use super::alternative::Address;
use crate::{Result, excerpt, refusal};

/// A resource is the whole schema, or a subschema with an `$id`.
#[derive(Default)]
pub(super) struct References<'a> {
    /// The resource around each subschema that has a `$ref`.
    resource_of: HashMap<Address, &'a Value>,
    /// By `$id`, and by the endings of its path. `None` where two resources share one.
    resources: HashMap<&'a str, Option<&'a Value>>,
    anchors: HashMap<(Address, &'a str), &'a Value>,
}

impl<'a> References<'a> {
    pub(super) fn new(root: &'a Value) -> Self {
        let draft = root["$schema"].as_str().unwrap_or_default();
        let id_keyword = if draft.contains("draft-04") {
            "id"
        } else {
            "$id"
        };
        let mut references = Self::default();
        references.index(root, root, id_keyword);
        references
    }

    fn index(&mut self, value: &'a Value, mut resource: &'a Value, id_keyword: &str) {
        if let Some(id) = value[id_keyword].as_str() {
            if let Some(anchor) = id.strip_prefix('#') {
                self.anchors.insert((resource, anchor), value);
            } else {
                resource = value;
                let id = id.trim_end_matches('#');
                let slashes = id.rmatch_indices('/').take(4);
                let endings = slashes
                    .flat_map(|(at, _)| [at, at + 1])
                    .filter(|&at| at > 0);
                for at in endings.chain([0]) {
                    let known = self.resources.entry(&id[at..]).or_insert(Some(value));
                    // Generators repeat a subschema, `$id` and all, wherever it is used.
                    *known = known.filter(|known| *known == value);
                }
            }
        }
        if let Some(anchor) = value["$anchor"].as_str() {
            self.anchors.insert((resource, anchor), value);
        }
        if value["$ref"].is_string() {
            self.resource_of.insert(value, resource);
        }
        let items = value.as_array().into_iter().flatten();
        for child in items.chain(value.as_object().into_iter().flat_map(|it| it.values())) {
            self.index(child, resource, id_keyword);
        }
    }

    /// `schema` has a `$ref`.
    pub(super) fn resolve(&self, schema: &'a Value) -> Result<&'a Value> {
        let reference = schema["$ref"].as_str().unwrap_or_default();
        self.find(schema, reference).ok_or_else(|| {
            refusal(format!(
                "the $ref '{}' points to nothing in this schema; put its target under $defs",
                excerpt(reference)
            ))
        })
    }

    fn find(&self, schema: Address, reference: &'a str) -> Option<&'a Value> {
        let (document, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = match document.trim_start_matches("./") {
            "" => *self.resource_of.get(&schema)?,
            id => (*self.resources.get(id)?)?,
        };
        if fragment.is_empty() || fragment.starts_with('/') {
            // Not every generator escapes a `%` in a name.
            let decoded = percent_decoded(fragment).and_then(|it| resource.pointer(&it));
            decoded.or_else(|| resource.pointer(fragment))
        } else {
            self.anchors.get(&(resource, fragment)).copied()
        }
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    String::from_utf8(bytes).ok()
}
