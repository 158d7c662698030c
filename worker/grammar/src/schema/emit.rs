//! Writes the graph as a schema for llguidance, with one definition for each node.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::alternative::Size;
use super::budget;
use super::graph::Graph;
use super::shape::{ANYTHING, Array, KeyPattern, NodeId, Object, Shape};
use super::string::without_stop_group;
use crate::keys::FreeKeys;
use crate::{Result, refusal};

/// Any of them may come next, and llguidance makes a pass over the whole grammar for each.
const MAX_OPTIONAL_RUN: usize = 500;
/// A grammar's rules take about this much memory for each byte of its simplified schema, and for
/// each unit of the budget that writing it took.
const RULE_BYTES_PER_BYTE: usize = 16;
const RULE_BYTES_PER_UNIT: usize = 4;

pub(crate) struct Simplified {
    pub schema: Value,
    pub free_keys: FreeKeys,
    /// An estimate of the memory that llguidance's rules for it take.
    pub rule_bytes: usize,
}

struct Emitter<'a> {
    graph: &'a Graph<'a>,
    definitions: Map<String, Value>,
    /// The name of each node's definition. Those in `pending` are not written yet.
    names: HashMap<NodeId, NodeId>,
    pending: Vec<NodeId>,
    /// The definitions that hold no other, by their text. Many nodes are just "a string".
    leaves: HashMap<String, NodeId>,
    free_keys: FreeKeys,
}

impl Graph<'_> {
    pub(super) fn emit(&self, root: NodeId) -> Result<Simplified> {
        let spent_before = self.budget.spent();
        let mut emitter = Emitter {
            graph: self,
            definitions: Map::new(),
            names: HashMap::new(),
            pending: Vec::new(),
            leaves: HashMap::new(),
            free_keys: FreeKeys::None,
        };
        let mut schema = json!({"allOf": [emitter.reference(root)?]});
        while let Some(node) = emitter.pending.pop() {
            let definition = emitter.definition(node)?;
            emitter.definitions.insert(node.to_string(), definition);
        }
        schema["$defs"] = emitter.definitions.into();
        Ok(Simplified {
            rule_bytes: schema.to_string().len() * RULE_BYTES_PER_BYTE
                + (self.budget.spent() - spent_before) * RULE_BYTES_PER_UNIT,
            schema,
            free_keys: emitter.free_keys,
        })
    }
}

fn object<const N: usize>(keywords: [(&str, Value); N]) -> Value {
    let given = keywords.into_iter().filter(|(_, value)| !value.is_null());
    given.collect()
}

impl Emitter<'_> {
    fn reference(&mut self, node: NodeId) -> Result<Value> {
        if node == ANYTHING {
            self.free_keys = self.free_keys.max(FreeKeys::Any);
            return Ok(true.into());
        }
        if self.graph.is_impossible(node) {
            return Ok(false.into());
        }
        self.graph.budget.spend(budget::SHAPE)?;
        if !self.names.contains_key(&node) {
            let mut shapes = self.graph.nodes[node].shapes.iter();
            let mut name = node;
            if shapes.any(|(shape, _)| matches!(shape, Shape::Array(_) | Shape::Object(_))) {
                self.pending.push(node);
            } else {
                let definition = self.definition(node)?;
                name = *self.leaves.entry(definition.to_string()).or_insert(node);
                self.definitions.insert(name.to_string(), definition);
            }
            self.names.insert(node, name);
        }
        Ok(json!({"$ref": format!("#/$defs/{}", self.names[&node])}))
    }

    fn definition(&mut self, node: NodeId) -> Result<Value> {
        let graph = self.graph;
        let (mut choices, mut literals) = (Vec::new(), Vec::new());
        for (shape, _) in &graph.nodes[node].shapes {
            match shape {
                Shape::Null => literals.push(Value::Null),
                Shape::Boolean(Some(value)) => literals.push((*value).into()),
                Shape::Boolean(None) => literals.extend([true.into(), false.into()]),
                Shape::StringLiteral(text) => {
                    self.pay_for_text(text)?;
                    literals.push((*text).into());
                }
                Shape::Number(numbers) => {
                    for mut choice in numbers.emit()? {
                        if let Some(literal) = choice.get_mut("const") {
                            graph.budget.spend(budget::SHAPE)?;
                            literals.push(literal.take());
                        } else {
                            // Its regular expression has a few groups for each digit of a bound.
                            let digits =
                                |name| choice[name].as_f64().map_or(0, |it| it.to_string().len());
                            graph
                                .budget
                                .spend(budget::SHAPE * (digits("minimum") + digits("maximum")))?;
                            choices.push(choice);
                        }
                    }
                }
                Shape::String(schema) => choices.push(schema.clone()),
                Shape::Unenforceable(_) => {}
                Shape::Array(array) => choices.push(self.array(array)?),
                Shape::Object(object) => choices.push(self.object(object)?),
            }
        }
        if !literals.is_empty() {
            choices.push(object([("enum", literals.into())]));
        }
        Ok(match <[_; 1]>::try_from(choices) {
            Ok([only]) => only,
            Err(choices) => object([("anyOf", choices.into())]),
        })
    }

    /// llguidance builds an expression for each character that JSON escapes.
    fn pay_for_text(&self, text: &str) -> Result<()> {
        let is_escaped = |byte: &u8| byte.is_ascii_control() || b"\"\\".contains(byte);
        let escapes = text.bytes().filter(is_escaped).count();
        (self.graph.budget).spend(text.len() * budget::BYTE + escapes * budget::PART)
    }

    /// llguidance's rules for a count grow with the square of its number of bits.
    fn pay_for_counting(&self, size: Size) -> Result<()> {
        let bits = size.most.unwrap_or(size.least).checked_ilog2().unwrap_or(0) as usize;
        self.graph.budget.spend(bits.pow(2) * budget::SHAPE)
    }

    fn array(&mut self, array: &Array) -> Result<Value> {
        let Array { prefix, rest, size } = array;
        self.pay_for_counting(*size)?;
        let prefix = prefix.iter().map(|&item| self.reference(item));
        Ok(object([
            ("type", "array".into()),
            ("prefixItems", prefix.collect::<Result<_>>()?),
            ("items", self.reference(*rest)?),
            ("minItems", size.least.into()),
            ("maxItems", size.most.into()),
        ]))
    }

    fn object(&mut self, shape: &Object) -> Result<Value> {
        let graph = self.graph;
        let (mut properties, mut required, mut optional) = (Map::new(), Vec::new(), 0);
        let mut run = 0;
        for property in &shape.properties {
            self.pay_for_text(property.name)?;
            properties.insert(property.name.into(), self.reference(property.node)?);
            if property.is_required {
                required.push(property.name);
                run = 0;
            } else if !graph.is_impossible(property.node) {
                optional += 1;
                run += 1;
            }
            if run > MAX_OPTIONAL_RUN {
                return Err(refusal(format!(
                    "at most {MAX_OPTIONAL_RUN} optional properties may follow each other; make \
                     some of them required"
                )));
            }
        }
        let mut patterns = Map::new();
        for &KeyPattern { pattern, node, .. } in &shape.patterns {
            patterns.insert(without_stop_group(pattern), self.reference(node)?);
        }
        let additional = self.reference(shape.additional)?;
        if additional != false && patterns.values().any(|value| value == false) {
            return Err(refusal(
                "'patternProperties' can forbid keys only with \"additionalProperties\": false",
            ));
        }
        let free_keys = match (patterns.values().all(|it| it == false), additional == false) {
            (true, true) => FreeKeys::None,
            (true, false) => FreeKeys::Any,
            (false, _) => FreeKeys::Matching,
        };
        self.free_keys = self.free_keys.max(free_keys);

        self.pay_for_counting(shape.size)?;
        let listed = required.len() + optional;
        let most = (shape.size.most).filter(|&most| free_keys != FreeKeys::None || most < listed);
        // llguidance hashes the rest of the list at each property, and to count optional
        // properties it writes the object once for each of them.
        let is_counted = most.is_some() || shape.size.least > required.len();
        let copies = if is_counted { 1 + optional } else { 1 };
        (graph.budget).spend(copies * listed * (budget::PART + listed / 8))?;
        Ok(object([
            ("type", "object".into()),
            ("properties", properties.into()),
            ("required", required.into()),
            ("patternProperties", patterns.into()),
            ("additionalProperties", additional),
            ("minProperties", shape.size.least.into()),
            ("maxProperties", most.into()),
        ]))
    }
}
