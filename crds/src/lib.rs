//! Warmset's custom resources.
