//! The names of projects, in requirements and in the file names of packages.

/// The project that a requirement or a conda spec begins with, in a form that can be compared.
pub fn package_name(line: &str) -> String {
    normal_name(line.split(|c| !is_in_name(c)).next().unwrap_or_default())
}

pub(crate) fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

pub(crate) fn normal_name(name: &str) -> String {
    name.to_ascii_lowercase().replace(['-', '.'], "_")
}
