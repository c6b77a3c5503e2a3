"""The incident explorer, on Streamlit."""
