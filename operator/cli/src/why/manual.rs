//! The causes and fixes in the manual's troubleshooting page, which is built in so that the two agree.
//!
//! The operator's tests see to it that every reason and every obstacle has a row there.

const PAGE: &str = include_str!("../../../../docs/troubleshooting.md");

/// What to do about a reason or an obstacle. `None` if there is nothing to do, or it is from a newer release.
pub fn fix(key: &str) -> Option<String> {
    let has_fixes = |block: &&str| block.lines().next().is_some_and(|it| it.contains("| fix"));
    let lines = PAGE.split("\n\n").filter(has_fixes).flat_map(str::lines);
    let mut rows = lines.filter_map(|line| line.strip_prefix("| ")?.strip_suffix(" |"));
    let row = rows.find(|row| {
        row.split(" | ")
            .next()
            .is_some_and(|it| it.trim_matches('`') == key)
    })?;
    let cell = row.rsplit(" | ").next()?;
    match cell
        .strip_prefix("as for `")
        .and_then(|it| it.strip_suffix('`'))
    {
        Some(other) => fix(other),
        None => (cell != "none needed").then(|| plain(cell)),
    }
}

/// With each link as its words, and then its page.
fn plain(mut markdown: &str) -> String {
    let mut text = String::new();
    while let Some((before, link)) = markdown.split_once('[')
        && let Some((words, link)) = link.split_once("](")
        && let Some((target, rest)) = link.split_once(')')
    {
        let page = if target.starts_with('#') {
            "troubleshooting.md"
        } else {
            ""
        };
        text.extend([before, words, " (docs/", page, target, ")"]);
        markdown = rest;
    }
    text + markdown
}

#[cfg(test)]
mod tests {
    use warmset_core::Reason;
    use warmset_placement::Obstacle;

    use super::*;

    #[test]
    fn every_obstacle_and_every_failure_that_needs_one_has_a_fix_in_plain_words() {
        let needless = [Reason::WorkerEvicted, Reason::WorkerBusy];
        let reasons = Reason::KNOWN
            .iter()
            .filter(|it| !needless.contains(it))
            .map(Reason::to_string);
        for key in reasons.chain(Obstacle::ALL.map(|it| it.to_string())) {
            let fix = fix(&key).unwrap_or_else(|| panic!("{key} has no fix"));
            assert!(
                !fix.contains("](") && !fix.starts_with("as for"),
                "{key}: {fix}"
            );
        }
        assert_eq!((fix("Placed"), fix("Outbid")), (None, None));
    }

    #[test]
    fn a_link_names_its_page() {
        assert_eq!(
            plain("see [A GPU](#a-gpu), or [Teams](teams.md)."),
            "see A GPU (docs/troubleshooting.md#a-gpu), or Teams (docs/teams.md)."
        );
    }
}
