//! The variables that expressions use, and their values.

/// The names of params and probes are qualified.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Variable {
    Param(String),
    Probe(String),
    Arch,
    Cpu,
}

impl Variable {
    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Param(name) | Self::Probe(name) => name,
            Self::Arch => "arch",
            Self::Cpu => "cpu",
        }
    }
}

/// The value of a variable in an expression.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scalar {
    Text(String),
    Integer(i64),
    Bool(bool),
}

impl std::fmt::Display for Scalar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Bool(flag) => flag.fmt(f),
        }
    }
}
