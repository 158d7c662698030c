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

const MAX_BYTES: usize = 1024;
const MAX_TERMS: usize = 128;
const MAX_DEPTH: u16 = 16;
const PARSER_STACK_BYTES: usize = 64 << 20;

static STANDARD: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// A field's value, in a form that can be hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scalar<'a> {
    Flag(bool),
    Count(u64),
    Text(&'a str),
    Version((u32, u32)),
}

const GPU_FIELDS: [&str; 9] = [
    "name",
    "node",
    "product",
    "computeCapability",
    "memoryBytes",
    "freeBytes",
    "weight",
    "tasks",
    "warm",
];
// CEL reserves the word `namespace`, and a job's author knows it anyway.
const JOB_FIELDS: [&str; 2] = ["size", "failures"];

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
        gpu = GPU_FIELDS.join(","),
        job = JOB_FIELDS.join(",")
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
    reads: Vec<&'static str>,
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

    /// `job` has the value of each of [`JOB_FIELDS`].
    pub(crate) fn scorer(&self, job: [u64; JOB_FIELDS.len()]) -> Scorer<'_> {
        let mut context = Context::with_env(STANDARD.clone());
        let fields =
            (JOB_FIELDS.into_iter()).zip(job.map(|count| Value::from(Scalar::Count(count))));
        context.add_variable_from_value("job", fields.collect::<HashMap<_, _>>());
        Scorer {
            expression: self,
            context,
            values: Vec::new(),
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
fn check(tree: &IdedExpr) -> Result<Vec<&'static str>, ExpressionError> {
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
                match (&**owner, GPU_FIELDS.into_iter().find(|&it| it == field)) {
                    ("gpu", Some(name)) => reads.push(name),
                    ("job", _) if JOB_FIELDS.contains(&field) => {}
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
    context: Context<'s, 's>,
    values: Vec<Scalar<'s>>,
    scores: foldhash::HashMap<Vec<Scalar<'s>>, f64>,
}

impl<'s> Scorer<'s> {
    /// `read` gives the value of any of [`GPU_FIELDS`].
    pub fn score(
        &mut self,
        name: &str,
        read: impl Fn(&str) -> Scalar<'s>,
    ) -> Result<f64, ExpressionError> {
        let fields = self.expression.reads.iter().copied();
        self.values.clear();
        (self.values).extend(fields.clone().map(read));
        if let Some(&score) = self.scores.get(&self.values) {
            return Ok(score);
        }
        let values = self.values.iter().map(|&value| Value::from(value));
        let gpu: HashMap<_, _> = fields.zip(values).collect();
        self.context.add_variable_from_value("gpu", gpu);
        let failure = |cause: &str| ExpressionError::Evaluation {
            gpu: name.to_owned(),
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
        self.scores.insert(self.values.clone(), score);
        Ok(score)
    }
}

impl From<Scalar<'_>> for Value {
    fn from(scalar: Scalar) -> Self {
        match scalar {
            Scalar::Flag(flag) => Self::Bool(flag),
            Scalar::Count(count) => Self::Int(count.try_into().unwrap_or(i64::MAX)),
            Scalar::Text(text) => text.into(),
            Scalar::Version((major, minor)) => {
                Self::Float(f64::from(major) + f64::from(minor) / 10.0)
            }
        }
    }
}
