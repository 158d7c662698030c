//! Says what is going on, as xtask does.

pub fn announce(step: &str) {
    eprintln!("==> {step}");
}
