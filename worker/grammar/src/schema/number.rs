//! The numbers that an alternative allows, in a form that llguidance enforces exactly.
//!
//! llguidance keeps bounds as 64-bit floats, and remainders as 32-bit integers. So each bound is
//! rounded inward and made inclusive, which also keeps `0.99999999999999999999` from being read as 1.

use serde_json::{Number, Value, json};

use super::alternative::Alternative;
use crate::{Refusal, Result, refusal};

/// Whole numbers and multiples are worked out exactly, in units of this decimal place.
const DECIMALS: usize = 8;
const ONE: i128 = 100_000_000;
/// The most that a `multipleOf` may be without its decimal point, before remainders overflow.
const MAX_STEP_DIGITS: i128 = 300_000_000;
/// The largest float that is also a 64-bit integer.
const MAX_BOUND: f64 = 9_223_372_036_854_774_784.0;
/// A bound that is nearer to zero has more digits than llguidance can nest.
const MIN_BOUND: f64 = 1e-40;
/// A range with no more multiples than this is written as a list of them.
const MAX_LISTED: i128 = 8;

pub(super) struct Numbers {
    least: Option<f64>,
    most: Option<f64>,
    /// In units of 1 / [`ONE`].
    step: Option<i128>,
}

/// A lower bound. An upper bound is the lower bound of the negated numbers.
#[derive(Clone, Copy)]
struct Bound {
    value: f64,
    /// The first count of units that obeys it.
    units: i128,
    is_exclusive: bool,
}

impl Bound {
    fn new(number: &Number, sign: i8, is_exclusive: bool) -> Self {
        let value = number.as_f64().unwrap_or_default() * f64::from(sign);
        let (floor, is_exact) = match number.as_i128() {
            Some(whole) => (whole * i128::from(sign) * ONE, true),
            None => units(value),
        };
        Self {
            value,
            units: floor + i128::from(is_exclusive || !is_exact),
            is_exclusive,
        }
    }

    /// The first float that obeys it.
    fn first_float(self) -> f64 {
        let mut value = self.value;
        if value.abs() > 1e15 {
            return at_least(self.units);
        }
        if self.is_exclusive {
            value = value.next_up();
        }
        match value {
            _ if value.abs() >= MIN_BOUND => value,
            _ if value > 0.0 => MIN_BOUND,
            _ => 0.0,
        }
    }
}

/// A float's shortest decimal form, rounded down to whole units, and whether that lost nothing.
fn units(value: f64) -> (i128, bool) {
    let text = value.abs().min(1e20).to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let digits = format!("{whole}{fraction:0<DECIMALS$.DECIMALS$}");
    let (units, is_exact) = (digits.parse().unwrap_or(0), fraction.len() <= DECIMALS);
    if value < 0.0 {
        (-units - i128::from(!is_exact), is_exact)
    } else {
        (units, is_exact)
    }
}

fn nearest_float(units: i128) -> f64 {
    format!("{units}e-{DECIMALS}").parse().unwrap_or_default()
}

/// A float that is no less than `least` units, whether it is printed or cast to an integer.
#[expect(
    clippy::cast_possible_truncation,
    reason = "it is whole, and below 2^70"
)]
fn at_least(least: i128) -> f64 {
    let mut value = nearest_float(least).clamp(-MAX_BOUND, 2.0 * MAX_BOUND);
    while value <= MAX_BOUND && (units(value).0 < least || (value.ceil() as i128) * ONE < least) {
        value = value.next_up();
    }
    value
}

fn lower_bounds(
    alternative: &Alternative,
    [inclusive, exclusive, or_equal, strictly]: [&str; 4],
    sign: i8,
) -> Vec<Bound> {
    let of_schema = |schema: &Value| {
        let bound = |name, is_exclusive| {
            (schema[name].as_number()).map(|number| Bound::new(number, sign, is_exclusive))
        };
        [
            bound(inclusive, schema[exclusive] == true),
            bound(exclusive, true),
            bound(or_equal, false),
            bound(strictly, true),
        ]
    };
    let literals = alternative.literals().filter_map(Value::as_number);
    let literals = literals.map(|number| Bound::new(number, sign, false));
    let bounds = alternative.schemas().flat_map(of_schema).flatten();
    bounds.chain(literals).collect()
}

/// The least common multiple of every `multipleOf`, and of 1 for an integer.
fn step(alternative: &Alternative, is_integer: bool) -> Result<Option<i128>> {
    let mut step = is_integer.then_some(ONE);
    let steps = alternative
        .values("multipleOf")
        .chain(alternative.values("multiple_of"));
    for given in steps.filter_map(Value::as_f64) {
        let (units, is_exact) = units(given);
        if units <= 0 || !is_exact || digits(units).0 > MAX_STEP_DIGITS {
            return Err(unenforceable_step());
        }
        let (mut divisor, mut rest) = (units, step.unwrap_or(0));
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        let common = step.map_or(units, |step| step / divisor * units);
        if digits(common).0 > MAX_STEP_DIGITS {
            return Err(unenforceable_step());
        }
        step = Some(common);
    }
    Ok(step)
}

/// A step without its decimal point, and how many decimal places it has.
fn digits(mut step: i128) -> (i128, usize) {
    let mut places = DECIMALS;
    while places > 0 && step % 10 == 0 {
        (step, places) = (step / 10, places - 1);
    }
    (step, places)
}

/// llguidance finds a step's digits by multiplying by ten until no fraction is left, which fails
/// for 0.07 but works for a float beside it.
fn step_as_float(step: i128) -> Result<f64> {
    let (digits, places) = digits(step);
    let goal = nearest_float(digits * ONE);
    let nearest = nearest_float(step);
    let [above, below] = [nearest.next_up(), nearest.next_down()];
    let is_read = |&value: &f64| {
        (0..places)
            .fold(value, |it, _| it * 10.0)
            .total_cmp(&goal)
            .is_eq()
    };
    let candidates = [nearest, above, below, above.next_up(), below.next_down()];
    (candidates.into_iter().find(is_read)).ok_or_else(unenforceable_step)
}

fn unenforceable_step() -> Refusal {
    refusal(format!(
        "'multipleOf' must be above 0, with at most {DECIMALS} decimal places and 8 digits"
    ))
}

impl Numbers {
    /// `None` if no number obeys it.
    pub(super) fn new(alternative: &Alternative, is_integer: bool) -> Result<Option<Self>> {
        let step = step(alternative, is_integer)?;
        let lower = lower_bounds(alternative, ["minimum", "exclusiveMinimum", "ge", "gt"], 1);
        let upper = lower_bounds(alternative, ["maximum", "exclusiveMaximum", "le", "lt"], -1);
        let [least, most] = if let Some(step) = step {
            let [least, most] = [lower, upper].map(|bounds| {
                let units = bounds.iter().map(|bound| bound.units).max();
                units.map(|units| units + (-units).rem_euclid(step))
            });
            if least.zip(most).is_some_and(|(least, most)| least > -most) {
                return Ok(None);
            }
            [least, most].map(|units| units.map(at_least))
        } else {
            let tightest = |bounds: &[Bound]| {
                let key = |bound: &Bound| (bound.value, bound.is_exclusive, bound.units);
                let bounds = bounds.iter().copied();
                bounds.reduce(|a, b| if key(&a) < key(&b) { b } else { a })
            };
            let [least, most] = [tightest(&lower), tightest(&upper)];
            if let Some((least, most)) = least.zip(most) {
                let is_open = least.is_exclusive || most.is_exclusive;
                if least.value > -most.value || (is_open && least.value >= -most.value) {
                    return Ok(None);
                }
            }
            [least, most].map(|bound| bound.map(Bound::first_float))
        };
        // llguidance overflows on a bound of 19 digits that has no other bound beyond it.
        let closed = |bound: Option<f64>, other: Option<f64>| {
            bound.or((other >= Some(1e18)).then_some(-MAX_BOUND))
        };
        let numbers = Self {
            // Adding zero turns a negative zero into zero.
            least: closed(least, most).map(|least| least + 0.0),
            most: closed(most, least).map(|most| -most + 0.0),
            step,
        };
        if numbers.is_empty() {
            return Err(refusal(
                "a 'const', 'enum', 'minimum' or 'maximum' asks for a number that is too large or \
                 has too many digits; use a string for it",
            ));
        }
        Ok(Some(numbers))
    }

    fn is_empty(&self) -> bool {
        let range = self.least.zip(self.most);
        range.is_some_and(|(least, most)| least > most)
            || self.listed().is_some_and(|list| list.is_empty())
    }

    /// All of its numbers, if they are few.
    fn listed(&self) -> Option<Vec<f64>> {
        let (least, most) = self.least.zip(self.most)?;
        let Some(step) = self.step else {
            return (least >= most).then(|| vec![least]);
        };
        let first = -(-units(least).0).div_euclid(step);
        let end = units(most).0.div_euclid(step) + 1;
        let exact = |count: i128| {
            let value = at_least(count * step);
            (value.total_cmp(&-at_least(-count * step)).is_eq() || count == 0).then_some(value)
        };
        (end - first <= MAX_LISTED).then(|| (first..end).filter_map(exact).collect())
    }

    pub(super) fn is_disjoint_from(&self, other: &Self) -> bool {
        let is_below = |a: &Self, b: &Self| a.most.zip(b.least).is_some_and(|(a, b)| a < b);
        is_below(self, other) || is_below(other, self)
    }

    /// Schemas that together allow these numbers.
    pub(super) fn emit(&self) -> Result<Vec<Value>> {
        if let Some(list) = self.listed() {
            return Ok(list.into_iter().map(|it| json!({"const": it})).collect());
        }
        let is_integer = self.step.is_some_and(|step| step % ONE == 0);
        let mut range = json!({"type": if is_integer { "integer" } else { "number" }});
        if let Some(step) = self.step.filter(|&step| step != ONE) {
            range["multipleOf"] = step_as_float(step)?.into();
        }
        let mut extras = Vec::new();
        for (name, bound) in [("minimum", self.least), ("maximum", self.most)] {
            let Some(bound) = bound else { continue };
            range[name] = bound.into();
            // llguidance leaves out the numbers that a bound starts with, such as 0.2 below 0.25.
            let text = bound.to_string();
            let fraction = text.find('.').map_or(text.len(), |point| point + 2);
            let starts = (fraction..=text.len()).filter(|&end| !text[..end].ends_with('0'));
            let starts = starts.filter_map(|end| text[..end].parse().ok());
            extras.extend(starts.filter(|&it: &f64| it.fract() != 0.0 && self.contains(it)));
        }
        let extras = extras.into_iter().map(|it| json!({"const": it}));
        Ok([range].into_iter().chain(extras).collect())
    }

    fn contains(&self, value: f64) -> bool {
        let (units, is_exact) = units(value);
        self.least.is_none_or(|least| least <= value)
            && self.most.is_none_or(|most| value <= most)
            && self.step.is_none_or(|step| is_exact && units % step == 0)
    }
}
