"""Fits a network into too little memory, by offloading its blocks or splitting it over devices."""
