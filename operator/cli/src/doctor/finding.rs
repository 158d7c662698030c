//! The result of one check.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Jobs can run, but something needs attention.
    Warning,
    /// Jobs cannot run, or cannot run safely.
    Failed,
    /// The user may not read what the check needs.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Verdict {
    pub fn because(self, message: impl Into<String>) -> Finding {
        Finding {
            verdict: self,
            message: message.into(),
            fix: None,
        }
    }

    pub fn with_fix(self, message: impl Into<String>, fix: impl Into<String>) -> Finding {
        let mut finding = self.because(message);
        finding.fix = Some(fix.into());
        finding
    }
}
