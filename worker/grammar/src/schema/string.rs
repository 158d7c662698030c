//! The strings that an alternative allows, and the patterns of strings and keys.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::AssertUnwindSafe;

use llguidance::api::ParserLimits;
use llguidance::derivre::{Regex, RegexBuilder, StateID};
use llguidance::panic_utils::catch_unwind;
use llguidance::{GrammarBuilder, JsonCompileOptions, regex_to_lark};
use serde_json::{Value, json};

use super::alternative::Alternative;
use super::budget::{self, Budget};
use super::shape::Shape;
use crate::{Refusal, Result, excerpt, refusal};

const MAX_PATTERN_BYTES: usize = 32 << 10;
/// Groups and repetitions. The work of one step of matching grows with their square.
const MAX_PATTERN_OPERATORS: usize = 1000;
/// Patterns and formats on one string. The work of matching grows with their product.
const MAX_PATTERNS_TOGETHER: usize = 4;
const SEARCH_FUEL: u64 = 10_000;

/// llguidance checks the lengths of the months, but allows a year 0 and a leap day in any year.
const REAL_DATE: &str = concat!(
    "(?:(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])-(?:0[13-9]-..|1.-..|02-(?:[01].|2[0-8]))",
    "|(?:..(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
/// It also allows a leap second in any minute.
const REAL_TIME: &str = "..:..:[0-5]";

/// What has been learnt about a schema's patterns.
#[derive(Default)]
pub(super) struct Patterns<'a> {
    compiled: HashMap<&'a str, Regex>,
    /// Whether any string obeys a schema, by the schema's text.
    possible: HashMap<String, Result<bool>>,
}

impl<'a> Patterns<'a> {
    /// `None` if no string obeys it.
    pub(super) fn strings(
        &mut self,
        alternative: &Alternative<'a>,
        budget: &Budget,
    ) -> Result<Option<Shape<'a>>> {
        let Some(size) = alternative.size("minLength", "maxLength")? else {
            return Ok(None);
        };
        let texts = |keyword| {
            let mut texts: Vec<_> =
                (alternative.values(keyword).filter_map(Value::as_str)).collect();
            budget.spend(texts.iter().map(|it| it.len() * budget::BYTE).sum())?;
            texts.sort_unstable();
            texts.dedup();
            Ok(texts)
        };
        let (patterns, formats) = (texts("pattern")?, texts("format")?);
        if patterns.len() + formats.len() > MAX_PATTERNS_TOGETHER {
            return Err(refusal(format!(
                "at most {MAX_PATTERNS_TOGETHER} of 'pattern' and 'format' may apply to one string"
            )));
        }
        let mut all: Vec<_> = formats.iter().map(|format| of_format(format)).collect();

        if let Some(literal) = alternative.literals().find_map(Value::as_str) {
            budget.spend(literal.len() * alternative.literals().count())?;
            let length = literal.chars().count();
            let mut is_possible = alternative.literals().all(|other| other == literal)
                && (size.least..=size.most.unwrap_or(length)).contains(&length);
            for pattern in patterns {
                is_possible = is_possible && self.is_match(pattern, literal, budget)?;
            }
            if is_possible && !all.is_empty() {
                let schema = json!({"const": literal, "allOf": all});
                is_possible = self.is_possible(&schema, budget)??;
            }
            return Ok(is_possible.then_some(Shape::StringLiteral(literal)));
        }

        let mut schema = json!({"type": "string", "minLength": size.least});
        if let Some(most) = size.most {
            schema["maxLength"] = most.into();
        }
        if !(patterns.is_empty() && formats.is_empty()) {
            for pattern in patterns {
                pay_for(pattern, budget)?;
                all.push(json!({"type": "string", "pattern": narrowed(pattern)}));
            }
            schema["allOf"] = all.into();
            match self.is_possible(&schema, budget)? {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(refusal) => return Ok(Some(Shape::Unenforceable(refusal))),
            }
        }
        Ok(Some(Shape::String(schema)))
    }

    /// Asks llguidance. The inner error says why it cannot enforce the schema.
    fn is_possible(&mut self, schema: &Value, budget: &Budget) -> Result<Result<bool>> {
        let text = schema.to_string();
        // A new schema is compiled and searched here, and llguidance searches again for each use.
        let searches = if self.possible.contains_key(&text) {
            1
        } else {
            3
        };
        budget.spend(searches * budget::SEARCH)?;
        let known = self.possible.entry(text).or_insert_with(|| {
            let builder = GrammarBuilder::new(None, ParserLimits::default());
            let compile = || JsonCompileOptions::default().json_to_llg(builder, schema.clone());
            match catch_unwind(AssertUnwindSafe(compile)).map_err(|error| error.to_string()) {
                Ok(_) => Ok(true),
                Err(cause) if cause.starts_with("Unsatisfiable") => Ok(false),
                Err(cause) => Err(explain("pattern", &cause)),
            }
        });
        Ok(known.clone())
    }

    pub(super) fn check_key_pattern(&mut self, pattern: &'a str, budget: &Budget) -> Result<()> {
        pay_for(pattern, budget)?;
        self.compile(pattern, "patternProperties", budget).map(drop)
    }

    pub(super) fn is_match(
        &mut self,
        pattern: &'a str,
        text: &str,
        budget: &Budget,
    ) -> Result<bool> {
        budget.spend(budget::PART + pattern.len())?;
        let regex = self.compile(pattern, "pattern", budget)?;
        let mut state = regex.initial_state();
        for byte in text.bytes() {
            state = advance(regex, state, byte, budget)?;
        }
        Ok(regex.is_accepting(state))
    }

    /// How many keys other than `listed` match. It stops counting at `enough`.
    pub(super) fn count_keys(
        &mut self,
        pattern: &'a str,
        listed: &[&str],
        enough: usize,
        budget: &Budget,
    ) -> Result<usize> {
        if enough == 0 {
            return Ok(0);
        }
        let mut taken = 0;
        for name in listed {
            taken += usize::from(self.is_match(pattern, name, budget)?);
        }
        let regex = self.compile(pattern, "patternProperties", budget)?;
        // How many texts of the current length lead to each state. Each is the start of a match.
        let mut level = HashMap::from([(regex.initial_state(), 1)]);
        level.retain(|state, _| !state.is_dead());
        let mut matches = 0;
        while !level.is_empty() {
            if matches + level.values().sum::<usize>() >= taken + enough {
                return Ok(enough);
            }
            for (state, texts) in std::mem::take(&mut level) {
                matches += texts * usize::from(regex.is_accepting(state));
                for byte in 0..=u8::MAX {
                    let next = advance(regex, state, byte, budget)?;
                    if !next.is_dead() {
                        *level.entry(next).or_default() += texts;
                    }
                }
            }
        }
        Ok(matches - taken)
    }

    fn compile(&mut self, pattern: &'a str, keyword: &str, budget: &Budget) -> Result<&mut Regex> {
        let vacant = match self.compiled.entry(pattern) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        pay_for(pattern, budget)?;
        budget.spend(budget::SEARCH)?;
        let regex = catch_unwind(|| {
            let mut builder = RegexBuilder::new();
            let text = regex_to_lark(&without_stop_group(pattern), "dw");
            let expression = builder.mk_regex_for_serach(&text)?;
            builder.into_regex_limited(expression, SEARCH_FUEL)
        });
        Ok(vacant.insert(regex.map_err(|error| explain(keyword, &error.to_string()))?))
    }
}

fn advance(regex: &mut Regex, state: StateID, byte: u8, budget: &Budget) -> Result<StateID> {
    let before = regex.cost();
    let next = regex.transition(state, byte);
    let cost = usize::try_from(regex.cost() - before).unwrap_or(usize::MAX);
    budget.spend(cost.saturating_mul(4).max(1))?;
    Ok(next)
}

fn of_format(format: &str) -> Value {
    let mut schema = json!({"type": "string", "format": format});
    schema["pattern"] = match format {
        "date" => format!("^{REAL_DATE}$").into(),
        "date-time" => format!("^{REAL_DATE}.{REAL_TIME}").into(),
        "time" => format!("^{REAL_TIME}").into(),
        _ => return schema,
    };
    schema
}

/// Spends what parsing a pattern costs, before it is parsed.
fn pay_for(pattern: &str, budget: &Budget) -> Result<()> {
    let count = |set: &[char]| pattern.matches(set).count();
    let operators = count(&['(', '?', '*', '+', '{']);
    if pattern.len() > MAX_PATTERN_BYTES || operators > MAX_PATTERN_OPERATORS {
        return Err(refusal(format!(
            "a 'pattern' may have at most {MAX_PATTERN_BYTES} bytes, and {MAX_PATTERN_OPERATORS} \
             groups and repetitions"
        )));
    }
    // A Unicode class has hundreds of ranges, and ignoring case visits each character of a class.
    let unicode_classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
    let ignores_case = pattern.split("(?").skip(1).any(|group| {
        let mut flags = group.chars().take_while(char::is_ascii_lowercase);
        flags.any(|flag| flag == 'i')
    });
    let is_wide = !pattern.is_ascii()
        || [
            r"\x{", r"\u", r"\U", r"\p", r"\P", r"\D", r"\S", r"\W", "[^",
        ]
        .iter()
        .any(|escape| pattern.contains(escape));
    let folded = usize::from(ignores_case && is_wide) * (count(&['[']) + unicode_classes);
    let classes = (unicode_classes + 200 * folded) * budget::SEARCH;
    // Each `.`, `\s` or `\w` becomes a longer class.
    let bytes = regex_to_lark(&narrowed(pattern), "dw").len();
    budget.spend(20 * bytes + operators.pow(2) + classes)
}

/// llguidance gives a group with this name a meaning of its own.
pub(super) fn without_stop_group(pattern: &str) -> String {
    (pattern.replace("(?P<stop>", "(?:")).replace("(?<stop>", "(?:")
}

/// JavaScript, Python and Rust disagree on a few characters for `.`, `\s` and `\S`. This leaves
/// those characters out, so that an answer matches in all three.
fn narrowed(pattern: &str) -> String {
    const AGREED_SPACE: &str = r"[\s--\x85]";
    const ANY_SPACE: &str = r"[\s\x1C-\x1F\uFEFF]";
    let pattern = without_stop_group(pattern);
    let has_dot_flag = pattern.contains("(?s");
    let mut narrowed = String::new();
    // Whether the open class is negated.
    let mut class = None;
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\\' => match (characters.next(), class == Some(true)) {
                (Some('s'), false) => narrowed.push_str(AGREED_SPACE),
                (Some('s'), true) => narrowed.push_str(ANY_SPACE),
                (Some('S'), false) => narrowed.extend(["[^", ANY_SPACE, "]"]),
                (Some('S'), true) => narrowed.extend(["[^", AGREED_SPACE, "]"]),
                (escaped, _) => narrowed.extend(['\\'].into_iter().chain(escaped)),
            },
            '.' if class.is_none() && !has_dot_flag => narrowed.push_str(r"[^\n\r\u2028\u2029]"),
            '[' if class.is_none() => {
                narrowed.push('[');
                let negation = characters.next_if_eq(&'^');
                class = Some(negation.is_some());
                // A bracket that comes first does not close the class.
                narrowed.extend(negation.into_iter().chain(characters.next_if_eq(&']')));
            }
            _ => {
                narrowed.push(character);
                class = class.filter(|_| character != ']');
            }
        }
    }
    // `[\s\S]` is the usual way to write any character.
    narrowed.replace(&format!("[{AGREED_SPACE}[^{ANY_SPACE}]]"), r"[\s\S]")
}

fn explain(keyword: &str, cause: &str) -> Refusal {
    refusal(
        if let Some(format) = cause.strip_prefix("Unknown format: ") {
            format!(
                "the format '{}' is not supported; use 'pattern'",
                excerpt(format)
            )
        } else if cause.starts_with("regex parse error") {
            let cause = cause.lines().last().unwrap_or_default();
            format!(
                "'{keyword}' cannot be read: {}",
                cause.trim_start_matches("error: ")
            )
        } else if cause.starts_with("lookarounds") {
            format!("'{keyword}' has a look-around, a word boundary or an anchor in its middle")
        } else {
            format!("'{keyword}' is too complex, alone or with the string's format and length")
        },
    )
}
