//! Plain types that every part of Warmset shares.
