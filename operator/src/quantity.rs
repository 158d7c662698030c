//! Kubernetes quantities, and the CPU and memory that a pod requests.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const RESOURCES: [&str; 3] = ["cpu", "memory", "pods"];

/// Thousandths of each of [`RESOURCES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts(pub [u64; RESOURCES.len()]);

impl Amounts {
    const ONE_POD: Self = Self([0, 0, 1000]);

    /// What a pod with one such container takes. A limit with no request is also the request.
    pub fn of_pod_with(resources: &ResourceRequirements) -> Self {
        Self::requested(resources).plus(Self::ONE_POD)
    }

    pub fn requested(resources: &ResourceRequirements) -> Self {
        let (requests, limits) = (resources.requests.as_ref(), resources.limits.as_ref());
        Self(RESOURCES.map(|name| amount(requests, name).or(amount(limits, name)).unwrap_or(0)))
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// How many times this fits in `allocatable`, once `taken` is subtracted.
    pub fn count_in(self, allocatable: Option<&BTreeMap<String, Quantity>>, taken: Self) -> usize {
        let counts = RESOURCES.iter().enumerate().filter_map(|(i, name)| {
            let free = amount(allocatable, name)?.saturating_sub(taken.0[i]);
            usize::try_from(free.checked_div(self.0[i])?).ok()
        });
        counts.min().unwrap_or(usize::MAX)
    }

    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|i| with(self.0[i], other.0[i])))
    }
}

fn amount(quantities: Option<&BTreeMap<String, Quantity>>, name: &str) -> Option<u64> {
    thousandths(&quantities?.get(name)?.0)
}

pub fn bytes(quantity: &str) -> Option<u64> {
    Some(thousandths(quantity)?.div_ceil(1000))
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates"
)]
pub fn thousandths(quantity: &str) -> Option<u64> {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let power = |prefixes: &str, prefix| i32::try_from(prefixes.find(prefix)?).ok();
    let unit = match suffix.strip_suffix('i') {
        Some(prefix) => 1024_f64.powi(power(" KMGTPE", prefix)?),
        None if suffix.is_empty() => 1.0,
        None => 1000_f64.powi(power("num kMGTPE", suffix)? - 3),
    };
    Some((number.parse::<f64>().ok()? * unit * 1000.0).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_quantity_is_read() {
        for (quantity, expected) in [
            ("2", Some(2000)),
            ("0.5", Some(500)),
            ("100m", Some(100)),
            ("2000u", Some(2)),
            ("1k", Some(1_000_000)),
            ("1e3", Some(1_000_000)),
            ("1.5Ki", Some(1_536_000)),
            ("4Gi", Some(4000 << 30)),
            ("9Ei", Some(u64::MAX)),
            ("lots", None),
        ] {
            assert_eq!(thousandths(quantity), expected, "{quantity}");
        }
    }
}
