mod builders;
mod cases;
mod properties;
