//! What a panic logs.

use warmset_telemetry::Log;

/// A pod's last line of output becomes its job's message, so that line must give the cause.
/// The panic's own message is left out, because it may quote a prompt.
pub fn log_only_location(log: Log) {
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(|place| format!(" at {place}"));
        let place = place.unwrap_or_default();
        log.last_word(format_args!(
            "the worker panicked{place}, which is a bug in Warmset"
        ));
    }));
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::process::Command;

    /// The hook belongs to the whole process, so the test panics in a copy of itself.
    #[test]
    fn a_panic_is_one_line_without_its_words() {
        const IS_COPY: &str = "PANIC_TEST_COPY";
        if env::var_os(IS_COPY).is_some() {
            super::log_only_location(super::Log::default());
            panic!("a secret prompt");
        }
        let copy = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_is_one_line_without_its_words"])
            .env(IS_COPY, "yes")
            .output();
        let said = String::from_utf8(copy.unwrap().stderr).unwrap();
        assert_eq!(said.lines().count(), 1, "{said}");
        assert!(said.contains(file!()) && !said.contains("secret"), "{said}");
    }
}
