//! Parses the cache's size limit, as an admin writes it.

const UNITS: [(&str, u64); 9] = [
    ("", 1),
    ("k", 1_000),
    ("M", 1_000_000),
    ("G", 1_000_000_000),
    ("T", 1_000_000_000_000),
    ("Ki", 1 << 10),
    ("Mi", 1 << 20),
    ("Gi", 1 << 30),
    ("Ti", 1 << 40),
];

/// The bytes in a Kubernetes quantity with no fraction or exponent.
pub fn parse_budget(text: &str) -> Result<u64, &'static str> {
    let bytes = UNITS.iter().find_map(|(unit, unit_bytes)| {
        let count: u64 = text.strip_suffix(unit)?.parse().ok()?;
        count.checked_mul(*unit_bytes)
    });
    bytes.ok_or("write a whole number and a unit, such as 500Mi, 100Gi or 2T")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_a_whole_quantity() {
        assert_eq!(parse_budget("100Gi"), Ok(100 << 30));
        assert_eq!(parse_budget("2k"), Ok(2000));
        assert_eq!(parse_budget("0"), Ok(0));
        for text in ["", "Gi", "1.5Gi", "-1", "10GB", "99999999999Ti"] {
            assert!(parse_budget(text).is_err(), "{text}");
        }
    }
}
