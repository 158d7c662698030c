//! Names on the command line. They go into URLs and selectors, so only what Kubernetes allows passes.

const MAX_NAME_BYTES: usize = 253;

pub fn object(name: &str) -> Result<String, String> {
    let is_inner = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit();
    let is_name = name.len() <= MAX_NAME_BYTES
        && name.bytes().next().is_some_and(is_inner)
        && name.bytes().all(|b| is_inner(b) || b == b'-' || b == b'.');
    let rule =
        "a name has lower-case letters, digits, '-' and '.', and starts with a letter or a digit";
    is_name.then(|| name.to_owned()).ok_or(rule.to_owned())
}

/// `hello`, or `ij/hello` and the like, as `kubectl get -o name` prints.
pub fn job(name: &str) -> Result<String, String> {
    of_kind(name, &["ij", "inferencejob", "inferencejobs"])
}

pub fn gpu(name: &str) -> Result<String, String> {
    of_kind(name, &["gpu", "gpus"])
}

fn of_kind(name: &str, kinds: &[&str]) -> Result<String, String> {
    match name.split_once('/') {
        None => object(name),
        Some((kind, name)) if kinds.contains(&kind.trim_end_matches(".warmset.dev")) => {
            object(name)
        }
        Some(_) => Err(format!("write NAME or {}/NAME", kinds[0])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_its_kind_and_nothing_that_means_something_in_a_url() {
        for name in ["a-1.b", "ij/a-1.b", "inferencejob.warmset.dev/a-1.b"] {
            assert_eq!(job(name).as_deref(), Ok("a-1.b"));
        }
        for name in ["", "..", "pod/a", "ij/a/status", "a?watch=1", "a,b", "A"] {
            assert!(job(name).is_err(), "{name}");
        }
    }
}
