//! The `Custom` policy's CEL expressions.
//!
//! The cost limit is checked once, on the syntax tree. With no loops and no regular expressions,
//! each term is evaluated at most once, so the number of terms bounds the time and the memory.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};
use std::thread;

use cel::common::ast::{EntryExpr, Expr};
use cel::{Context, Env, IdedExpr, Value};
use warmset_core::message;

use crate::fleet::Slot;
use crate::{Job, Warmth};

const MAX_BYTES: usize = 1024;
const MAX_TERMS: usize = 128;
const MAX_DEPTH: u16 = 16;
const PARSER_STACK_BYTES: usize = 64 << 20;

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Fact<'a> {
    Flag(bool),
    Count(u64),
    Text(&'a str),
    Version((u32, u32)),
}

type ReadGpu = for<'a> fn(&Slot<'a>, &Job, &'a str) -> Fact<'a>;
type ReadJob = for<'a> fn(&Job<'a>) -> Fact<'a>;

const GPU_FIELDS: [(&str, ReadGpu); 9] = [
    ("name", |slot, _, _| Fact::Text(slot.gpu.name)),
    ("node", |_, _, node| Fact::Text(node)),
    ("product", |slot, _, _| Fact::Text(slot.gpu.product)),
    ("computeCapability", |slot, _, _| {
        Fact::Version(slot.gpu.compute_capability)
    }),
    ("memoryBytes", |slot, _, _| {
        Fact::Count(slot.gpu.memory.map_or(0, |m| m.usable_bytes))
    }),
    ("freeBytes", |slot, _, _| Fact::Count(slot.free_bytes())),
    ("weight", |slot, _, _| Fact::Count(slot.gpu.weight.into())),
    ("tasks", |slot, _, _| Fact::Count(slot.tasks as u64)),
    ("warm", |slot, job, _| {
        Fact::Flag(slot.warmth(job) == Warmth::Warm)
    }),
];

// CEL reserves the word `namespace`, and a job's author knows it anyway.
const JOB_FIELDS: [(&str, ReadJob); 2] = [
    ("size", |job| Fact::Count(job.size)),
    ("failures", |job| Fact::Count(job.failed_on.len() as u64)),
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpressionError {
    #[error("the Custom policy needs placement.expression")]
    Missing,
    #[error(
        "placement.expression is too costly: keep it to {MAX_BYTES} bytes and {MAX_TERMS} terms"
    )]
    TooCostly,
    #[error(
        "placement.expression may not loop, as all, exists, map and filter do, nor use matches: \
         use in, contains, startsWith or endsWith"
    )]
    Unbounded,
    #[error("placement.expression is not valid CEL, or nests more than {MAX_DEPTH} deep: {0}")]
    Syntax(String),
    #[error(
        "placement.expression cannot use {0}: it has gpu.{{{gpu}}} and job.{{{job}}}",
        gpu = GPU_FIELDS.map(|(name, _)| name).join(","),
        job = JOB_FIELDS.map(|(name, _)| name).join(",")
    )]
    Unknown(String),
    #[error("placement.expression fails on GPU {gpu}: {cause}")]
    Evaluation { gpu: String, cause: String },
}

/// An expression that is within the cost limit and names only what exists.
#[derive(Clone, Debug)]
pub struct Expression {
    tree: Arc<IdedExpr>,
    /// Which of [`GPU_FIELDS`] it reads.
    reads: Vec<usize>,
}

impl Expression {
    pub fn compile(source: &str) -> Result<Self, ExpressionError> {
        if source.len() > MAX_BYTES {
            return Err(ExpressionError::TooCostly);
        }
        let tree = parse(source).map_err(|cause| ExpressionError::Syntax(message(&cause)))?;
        let reads = check(&tree)?;
        let tree = Arc::new(tree);
        Ok(Self { tree, reads })
    }

    pub(crate) fn scorer<'s>(&'s self, job: &'s Job<'s>) -> Scorer<'s> {
        let mut context = Context::with_env(STANDARD.clone());
        let fields = JOB_FIELDS.map(|(name, read)| (name, Value::from(read(job))));
        context.add_variable_from_value("job", HashMap::from(fields));
        Scorer {
            expression: self,
            job,
            context,
            facts: Vec::new(),
            scores: foldhash::HashMap::default(),
        }
    }
}

/// The generated parser takes more stack for each level than a caller's thread may have, so it gets
/// a thread of its own. That also keeps a panic on a user's text from ending the operator.
fn parse(source: &str) -> Result<IdedExpr, String> {
    let parse = || {
        let parser = STANDARD.parser().max_recursion_depth(MAX_DEPTH);
        parser.parse(source).map_err(|errors| {
            let first = errors.errors.first();
            let cause = first.map(|error| format!("at column {}: {}", error.pos.1, error.msg));
            cause.unwrap_or_default()
        })
    };
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(PARSER_STACK_BYTES);
        let parser = builder
            .spawn_scoped(scope, parse)
            .map_err(|error| error.to_string())?;
        parser
            .join()
            .unwrap_or_else(|_| Err("the parser gave up".to_owned()))
    })
}

/// Applies the limits, and returns the GPU's fields that are read.
fn check(tree: &IdedExpr) -> Result<Vec<usize>, ExpressionError> {
    let unknown = |name: &str| ExpressionError::Unknown(message(name));
    let (mut reads, mut unseen, mut terms) = (Vec::new(), vec![tree], 0);
    while let Some(term) = unseen.pop() {
        terms += 1;
        match &term.expr {
            _ if terms > MAX_TERMS => return Err(ExpressionError::TooCostly),
            Expr::Comprehension(_) => return Err(ExpressionError::Unbounded),
            Expr::Call(call) if call.func_name == "matches" => {
                return Err(ExpressionError::Unbounded);
            }
            Expr::Call(call) => unseen.extend(call.args.iter().chain(call.target.as_deref())),
            Expr::List(list) => unseen.extend(&list.elements),
            Expr::Map(map) => {
                for entry in &map.entries {
                    if let EntryExpr::MapEntry(entry) = &entry.expr {
                        unseen.extend([&entry.key, &entry.value]);
                    }
                }
            }
            Expr::Select(select) => {
                let Expr::Ident(owner) = &select.operand.expr else {
                    unseen.push(&select.operand);
                    continue;
                };
                let field = select.field.as_str();
                match (&**owner, GPU_FIELDS.iter().position(|f| f.0 == field)) {
                    ("gpu", Some(index)) => reads.push(index),
                    ("job", _) if JOB_FIELDS.iter().any(|f| f.0 == field) => {}
                    _ => return Err(unknown(&format!("{owner}.{field}"))),
                }
            }
            Expr::Ident(name) => return Err(unknown(name)),
            Expr::Struct(message) => return Err(unknown(&message.type_name)),
            Expr::Literal(_) | Expr::Unspecified => {}
        }
    }
    reads.sort_unstable();
    reads.dedup();
    Ok(reads)
}

/// Scores GPUs for one job. Those that agree in every field that is read share one evaluation.
pub struct Scorer<'s> {
    expression: &'s Expression,
    job: &'s Job<'s>,
    context: Context<'s, 's>,
    facts: Vec<Fact<'s>>,
    scores: foldhash::HashMap<Vec<Fact<'s>>, f64>,
}

impl<'s> Scorer<'s> {
    pub fn score(&mut self, slot: &Slot<'s>, node: &'s str) -> Result<f64, ExpressionError> {
        let fields = self.expression.reads.iter().map(|&index| GPU_FIELDS[index]);
        self.facts.clear();
        (self.facts).extend(fields.clone().map(|(_, read)| read(slot, self.job, node)));
        if let Some(&score) = self.scores.get(&self.facts) {
            return Ok(score);
        }
        let values = self.facts.iter().map(|&fact| Value::from(fact));
        let gpu: HashMap<_, _> = fields.map(|(name, _)| name).zip(values).collect();
        self.context.add_variable_from_value("gpu", gpu);
        let failure = |cause: &str| ExpressionError::Evaluation {
            gpu: slot.gpu.name.to_owned(),
            cause: message(cause),
        };
        // One user's expression must not end the operator.
        let resolve = AssertUnwindSafe(|| self.context.resolve(&self.expression.tree));
        let score = match catch_unwind(resolve).map_err(|_| failure("it cannot be evaluated"))? {
            Ok(Value::Float(score)) if !score.is_nan() => score,
            Ok(Value::Int(score)) => score as f64,
            Ok(Value::UInt(score)) => score as f64,
            Ok(_) => {
                return Err(failure(
                    "the result is not a number, as `gpu.warm ? 1 : 0` is",
                ));
            }
            Err(error) => return Err(failure(&error.to_string())),
        };
        self.scores.insert(self.facts.clone(), score);
        Ok(score)
    }
}

impl From<Fact<'_>> for Value {
    fn from(fact: Fact) -> Self {
        match fact {
            Fact::Flag(flag) => Self::Bool(flag),
            Fact::Count(count) => Self::Int(count.try_into().unwrap_or(i64::MAX)),
            Fact::Text(text) => text.into(),
            Fact::Version((major, minor)) => {
                Self::Float(f64::from(major) + f64::from(minor) / 10.0)
            }
        }
    }
}
