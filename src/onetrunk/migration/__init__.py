"""The configs of RL4LMs and trlX as onetrunk's, from dict to dict."""
